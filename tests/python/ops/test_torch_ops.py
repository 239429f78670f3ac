"""What must hold for every op on PyTorch's tensors."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits
from support.running import skip_without_gpu
from support.torch_cases import E4M3, case_names, make_case, without_rows

every_op = pytest.mark.parametrize("name", case_names())


def results_of(name, device, rows=5, wrap=lambda call: call):
    case = make_case(name, rows)
    return tree_leaves(wrap(case.call)(*case.on(device)))


def assert_same_bits(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (other.dtype, other.shape)
        assert torch.equal(result.cpu().flatten().view(torch.uint8), other.cpu().flatten().view(torch.uint8))


def comparable_copy(tensor):
    """opcheck compares with allclose, which PyTorch lacks for FP8."""
    return (tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor).clone()


class CustomOpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "samebits":
            self.calls.append((op, tree_map_only(torch.Tensor, comparable_copy, args)))
        return op(*args, **(kwargs or {}))


def test_every_op_of_the_library_has_a_function_and_a_case():
    ran = set()
    for name in case_names():
        results_of(name, "cpu")
        ran.add(samebits.last_call().op)
    assert ran == {*samebits._native.PUBLIC_OP_NAMES, "fp8_linear"}
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("samebits::")}
    assert registered == {f"samebits::{name}" for name in case_names()}


@every_op
def test_values(name, device):
    case = make_case(name)
    results = tree_leaves(case.call(*case.on(device)))
    ran = samebits.last_call()
    assert (ran.device, ran.variant == "twin") == (str(results[0].device), device == "cpu")
    for result, expected in zip(results, case.expected, strict=True):
        assert result.device.type == device
        margin = case.tolerance * expected.double().abs().max().item()
        torch.testing.assert_close(result.cpu().double(), expected.double(), rtol=0, atol=margin)


@every_op
def test_zero_rows(name, device):
    case = without_rows(name)
    results = tree_leaves(case.call(*case.on(device)))
    # A weight without rows has no blocks either.
    shapes = (
        [(0, 256), (0, 2)] if name == "fp8_quantize_weight" else [tensor.shape for tensor in case.expected]
    )
    assert [result.shape for result in results] == shapes


@every_op
def test_opcheck(name, device):
    case = make_case(name)
    arguments = case.on(device)
    with CustomOpCalls() as seen:
        case.call(*arguments)
    [(op, args)] = seen.calls
    assert op is getattr(torch.ops.samebits, name).default
    torch.library.opcheck(op, args)


@every_op
def test_the_schema_names_all_that_is_written(name):
    case = make_case(name)
    before = [
        (tensor, tensor.clone(), tensor._version) for tensor in case.arguments if torch.is_tensor(tensor)
    ]
    case.call(*case.arguments)
    for tensor, copy, version in before:
        unchanged = torch.equal(tensor.view(torch.uint8), copy.view(torch.uint8))
        awaits_whole_chunk = name == "gated_delta_net" and tensor is case.arguments[-2]
        assert (unchanged and not awaits_whole_chunk) == (tensor._version == version)


@every_op
def test_one_compiled_graph_serves_any_row_count(name, device):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    case = make_case(name)
    compiled = torch.compile(case.call, fullgraph=True, backend=backend)
    arguments = case.on(device)
    for tensor, other in zip(arguments, make_case(name, 6).arguments, strict=True):
        for axis in range(tensor.ndim if torch.is_tensor(tensor) else 0):
            if tensor.shape[axis] != other.shape[axis]:
                torch._dynamo.mark_dynamic(tensor, axis)
    assert_same_bits(tree_leaves(compiled(*arguments)), results_of(name, device))
    assert_same_bits(results_of(name, device, 6, lambda _: compiled), results_of(name, device, 6))
    assert backend.frame_count == 1


@every_op
def test_the_Gpu_gives_the_cpus_bits(name):
    skip_without_gpu()
    if samebits._native.arithmetic_profile(0) != samebits._native.arithmetic_profile(-1):
        pytest.skip("this GPU has another arithmetic profile than the CPU")
    assert_same_bits(results_of(name, "cuda"), results_of(name, "cpu"))


@every_op
def test_a_Gpu_graph_replays_the_eager_bits(name):
    skip_without_gpu()
    case = make_case(name)
    arguments = case.on("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tree_leaves(case.call(*arguments))
    graph.replay()
    assert_same_bits(results, results_of(name, "cuda"))
