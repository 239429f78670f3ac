"""Weights, refusals, and how the ops get along with the rest of PyTorch."""

import re
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import bfloat16, float32
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import samebits as sb
from support.running import skip_without_gpu
from support.torch_cases import E4M3, exl3_layer, fp8_matrices, ints, make_case, normal, normed

MANUAL = (Path(__file__).parents[3] / "docs/pytorch.md").read_text()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weight_of(kind):
    if kind == "exl3":
        layer, _ = exl3_layer(256, 384)
        return sb.Exl3Weight(layer.trellis, layer.suh, layer.svh, "mul1", normal(384), out_features=300)
    return (sb.DenseWeight if kind == "dense" else sb.Fp8Weight.quantize)(normal(300, 256), normal(300))


every_format = pytest.mark.parametrize("kind", ["dense", "fp8", "exl3"])


def test_the_manuals_examples_run_with_inductor(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert len(examples) == 4
    (tmp_path / "manual.py").write_text("\n".join(examples))
    runpy.run_path(str(tmp_path / "manual.py"), run_name="manual")


def test_every_name_is_lazy_and_in_the_manual():
    imported = {name for name, value in vars(sb.ops).items() if callable(value)} - {"op_names"}
    assert sb.ops.__all__ == sorted(imported)
    assert all(getattr(sb, name) is getattr(sb.ops, name) for name in imported)
    assert imported <= set(re.findall(r"\w+", MANUAL))


def test_the_package_imports_without_torch_and_the_ops_say_what_they_need():
    script = """
import sys, samebits
assert not hasattr(samebits, "nothing") and "linear" in dir(samebits) and "torch" not in sys.modules
sys.modules["torch"] = None
samebits.linear
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.splitlines()[-1].startswith("ImportError: the ops of samebits need PyTorch")


@every_format
def test_a_slice_of_the_outputs_shares_memory_and_keeps_the_bits(kind, device):
    x, weight = normal(2, 3, 256).to(device), weight_of(kind).to(device)
    whole = sb.linear(x, weight, float32)
    for start, stop in (0, 128), (128, 300):
        part = weight.slice_outputs(start, stop)
        assert torch.equal(sb.linear(x, part, float32), whole[..., start:stop])
        for name, tensor in part.tensors().items():
            assert tensor.untyped_storage().data_ptr() == weight.tensors()[name].untyped_storage().data_ptr()


@every_format
def test_a_weight_in_a_modules_buffers_compiles(kind, device):
    class Layer(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.form = weight
            for name, tensor in weight.tensors().items():
                self.register_buffer(name, tensor)

        def forward(self, x):
            return sb.linear(x, self.form.with_tensors(self._buffers))

    x, weight = normal(3, 256).to(device), weight_of(kind)
    compiled = torch.compile(Layer(weight).to(device), fullgraph=True, backend="eager", dynamic=True)
    assert torch.equal(compiled(x), sb.linear(x, weight.to(device)))


@every_format
def test_views_are_read_and_written_in_place(kind, device):
    wide, buffer = normal(4, 512).to(device), torch.zeros(4, 320, device=device)
    weight, out = weight_of(kind).to(device), buffer[:, 8:308]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        assert sb.linear(wide[:, 256:], weight, out=out) is out
    assert not {event.name for event in profile.events()} & {"aten::copy_", "aten::clone", "aten::_to_copy"}
    assert torch.equal(
        buffer, torch.nn.functional.pad(sb.linear(wide[:, 256:].clone(), weight, float32), (8, 12))
    )


def test_fp8_linear_is_quantize_then_gemm_for_any_width(device):
    x, weight = normal(3, 200).to(device), sb.Fp8Weight.quantize(normal(130, 200)).to(device)
    expected = sb.fp8_gemm(*sb.fp8_quantize(x), weight.weight, weight.scale)
    assert torch.equal(sb.linear(x, weight, float32), expected)


def test_stacked_experts_are_shared_and_equal_listed_ones(device):
    (gate_up, scale, _), (down, down_scale, _) = fp8_matrices(3, 256, 256), fp8_matrices(3, 256, 128)
    fused = sb.Fp8Weight(gate_up, scale).to(device)
    stacks = [
        fused.slice_outputs(0, 128),
        fused.slice_outputs(128, 256),
        sb.Fp8Weight(down, down_scale).to(device),
    ]
    stacked = sb.Experts(*stacks)
    assert stacked.up.data_ptr() == fused.weight[:, 128:].data_ptr()
    listed = sb.Experts(*(list(map(sb.Fp8Weight, stack.weight, stack.scale)) for stack in stacks))
    x, (weights, ids) = normal(4, 256).to(device), sb.route(normal(4, 3).to(device), 2)
    assert torch.equal(sb.moe(x, stacked, ids, weights, float32), sb.moe(x, listed, ids, weights, float32))


def test_exl3_pieces_are_added_in_order(device):
    layers = [[exl3_layer(128, 128)[0].to(device) for _ in range(4)] for _ in range(3)]
    x, weights = normal(2, 128).to(device), torch.rand(2, 1).to(device)
    in_pieces = sb.moe(x, sb.Experts(*layers, pieces=2), ints([[1], [0]]).to(device), weights, float32)
    apart = sb.moe(x, sb.Experts(*layers), ints([[2, 3], [0, 1]]).to(device), weights.repeat(1, 2), float32)
    assert torch.equal(in_pieces, apart)


@pytest.mark.parametrize("compiled", [False, True])
def test_attention_takes_a_numerics_version(compiled, device):
    q, k, v = (normal(*shape, 2, 128).bfloat16().to(device) for shape in ([200], [1, 256], [1, 256]))
    tables = [ints(each).to(device) for each in ([0, 200], [0, 1], [0], [200])]
    slots, counts = ints([list(range(200))] * 200).to(device), ints(list(range(1, 201))).to(device)

    def attend(numerics):
        options = {"out_dtype": float32, "numerics": numerics}
        sums = sb.sparse_partials(q, k, v, slots, counts, segments=2, numerics=numerics)
        return (
            sb.paged_attention(q, k, v, *tables, 200, **options),
            sb.sparse_attention(q, k, v, slots, counts, **options),
            sb.merge_partials(*sums, out_dtype=float32),
        )

    attend_here = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    old, new = attend_here(1), attend_here(None)
    assert not torch.equal(old[0], new[0])
    assert all(torch.equal(each, old[0]) for each in old)
    assert all(torch.equal(each, attend(2)[0]) for each in new)
    with pytest.raises(sb.InvalidArgument, match="no numerics version 3"):
        attend(3)


def test_host_functions():
    assert sb.exl3_unpack_signs(torch.tensor([5], dtype=torch.int16)).tolist() == [-1, 1, -1] + [1] * 13
    assert sb.exl3_input_exponent(torch.tensor([0.1, -0.2]).half()) == 2
    segments = sb.attention_segments(2051, 128)
    assert sb.attention_segment_start(segments - 1, 128) < 2051 <= sb.attention_segment_start(segments, 128)
    # The first frequency is high enough to stay, and the second is divided by the factor.
    table = sb.make_rope_table(2, 4, 1e6, llama3=sb.Llama3Scaling(4, 1, 2, 64))
    torch.testing.assert_close(table[1, 2:], torch.tensor([1, 1e-3 / 4]).sin(), rtol=1e-6, atol=0)


def test_hashed_routes():
    indices = torch.zeros(2, 2, dtype=torch.int32)
    table, tokens = ints([[0, 1], [3, 2]]), ints([1, 0])
    _, ids = sb.route(normal(2, 4), 2, hash_table=table, token_ids=tokens, token_expert_indices=indices)
    assert (ids.tolist(), indices.tolist()) == ([[3, 2], [0, 1]], [[0, 2], [1, 3]])


X, W = torch.zeros(2, 128, dtype=bfloat16), torch.zeros(128, 128, dtype=bfloat16)
REFUSALS = {
    "a must be bf16 or f16, not f32": lambda: sb.linear(X.float(), W),
    "b must be evenly spaced, contiguous rows": lambda: sb.linear(X, W.T),
    "b is on meta, but a is on cpu": lambda: sb.linear(X, W.to("meta")),
    "b must be a strided tensor": lambda: sb.linear(X, W.to_sparse()),
    "weight must be a tensor or a samebits weight, not list": lambda: sb.linear(X, []),
    "out must be torch.float32, not torch.bfloat16": lambda: sb.linear(X, W, float32, out=X.clone()),
    "variant 'fastest' cannot take this call on cpu; these can: twin": lambda: sb.linear(
        X, W, variant="fastest"
    ),
    "x has 64 columns, but the weight takes 128": lambda: sb.linear(X[:, :64], sb.Fp8Weight.quantize(W)),
    "the weight has its own": lambda: sb.linear(X, sb.DenseWeight(W, W[0]), bias=W[0]),
    "weight must be a torch.Tensor, not None": lambda: sb.rms_norm(X, None),
    "eps must be a number, not 'small'": lambda: sb.rms_norm(X, W[0], "small"),
    "x has an unsupported dtype": lambda: sb.rms_norm(X.to(torch.int8), W[0]),
    "x is missing, or has rank 0": lambda: sb.fp8_quantize(X[0, 0]),
    "ids must be i32, not i64": lambda: sb.embedding(torch.tensor([1]), W),
    "scoring must be 'softmax' or 'sigmoid' or 'sqrt_softplus', not 'max'": lambda: sb.route(X, 2, "max"),
    "token_ids must be a torch.Tensor, not None": lambda: sb.route(X, 2, hash_table=ints([[0, 1]])),
    "an output cannot have the shape [2, -1]": lambda: sb.topk(X, -1),
    "out must have shape [2, 3], not [2, 2]": lambda: sb.topk(X, 3, out=ints([[0, 0]] * 2)),
    "scale must have shape [1, 1], not [2, 1]": lambda: sb.Fp8Weight(W.to(E4M3), torch.ones(2, 1)),
    "must be whole blocks of 128": lambda: sb.Fp8Weight.quantize(W).slice_outputs(0, 64),
    "takes a device, not a dtype": lambda: sb.DenseWeight(W).to(float32),
    "up of expert 1 differs in form": lambda: sb.Experts([W, W], [W, W.half()], [W, W]),
    "down must have shape [2, 128, 128], not [1, 128, 128]": lambda: sb.Experts([W, W], [W, W], [W]),
    "cannot be mixed with another format": lambda: sb.Experts([exl3_layer(128, 128)[0]], [W], [W]),
    "gate must be a list of one or more weights": lambda: sb.Experts([], [], []),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_are_one_line(message):
    with pytest.raises(sb.InvalidArgument, match=re.escape(message)) as refusal:
        REFUSALS[message]()
    assert "\n" not in str(refusal.value)


def test_a_call_of_a_known_form_is_still_checked():
    square = W.clone()
    sb.linear(square, W, out=W.clone())
    with pytest.raises(sb.InvalidArgument, match="must not overlap"):
        sb.linear(square, W, out=square)


def test_subclasses_and_fake_tensors_go_through_the_custom_op():
    x, weight = normal(2, 3, 64, dtype=float32), normal(64)
    both = sb.rms_norm(TwoTensor(x[0].clone(), x[1].clone()), weight)
    torch.testing.assert_close(torch.stack([both.a, both.b]), normed(x, weight, 1e-6).float())
    with FakeTensorMode():
        q, scale = sb.fp8_quantize(torch.empty(7, 200))
    assert (q.dtype, scale.shape) == (E4M3, (7, 2))


def test_outputs_skip_the_dispatcher_only_where_nothing_watches(device):
    x = normal(6, 3, 8).to(device).transpose(0, 1)
    for shape, expected in [(None, (3, 6, 8)), (5, (3, 6, 5)), ([2, 0, 7], (2, 0, 7))]:
        made = sb._native.quick_empty(x, shape, None)
        assert (made.shape, made.dtype, made.device) == (expected, x.dtype, x.device)
        assert made.stride() == torch.empty(expected).stride()
    assert sb._native.quick_empty(x, None, float32).dtype == float32
    assert sb._native.quick_empty(x, [-1, 2], None) is None
    assert sb._native.quick_empty(x.to("meta"), None, None) is None
    assert sb._native.quick_empty(TwoTensor(x, x), None, None) is None
    with FakeTensorMode():
        assert sb._native.quick_empty(x, None, None) is None


def test_in_place_calls_on_views_of_one_cache_compile(device):
    def step(qkv, positions, table, slots, cache):
        q, k, v = qkv.split([4, 2, 2], 1)
        sb.rope(q, k, positions, table, out=(q, k))
        sb.cache_write(k, v, slots, cache[:, 0], cache[:, 1])

    given = [
        normal(2, 8, 64),
        ints([5, 6]),
        sb.make_rope_table(8, 64),
        ints([17, 3]),
        normal(2, 2, 16, 2, 64),
    ]
    eager, compiled = ([tensor.to(device, copy=True) for tensor in given] for _ in range(2))
    step(*eager)
    torch.compile(step, fullgraph=True, backend="aot_eager")(*compiled)
    assert all(map(torch.equal, eager, compiled))
    assert not torch.equal(eager[-1].cpu(), given[-1])


def test_a_twin_lets_other_threads_run():
    x, weight, ran = normal(256, 1024), normal(1024, 1024), []
    go = threading.Event()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    out, interval = sb.linear(x, weight), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread then runs only if this one gives up the GIL.
    try:
        go.set()
        deadline = time.monotonic() + 10
        while not ran and time.monotonic() < deadline:
            sb.linear(x, weight, out=out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_Gpu_and_cpu_tensors_do_not_mix():
    skip_without_gpu()
    with pytest.raises(sb.InvalidArgument, match="b is on cpu, but a is on cuda:0"):
        sb.linear(X.cuda(), W)


@every_format
def test_each_Gpu_variant_can_be_forced(kind):
    skip_without_gpu()
    x, weight = normal(4, 256).cuda(), weight_of(kind).to("cuda")
    expected = sb.linear(x, weight, float32)
    with pytest.raises(sb.InvalidArgument, match="these can: ") as refusal:
        sb.linear(x, weight, float32, variant="none")
    for variant in str(refusal.value).split("these can: ")[1].split(", "):
        assert torch.equal(sb.linear(x, weight, float32, variant=variant), expected)
        assert sb.last_call().variant == variant


def test_Gpu_work_follows_the_current_stream():
    skip_without_gpu()
    source, weight = normal(4, 256).cuda(), weight_of("exl3").to("cuda")
    x, expected = torch.zeros_like(source), sb.linear(source, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        sb.linear(x.copy_(x + 0), weight)  # A first launch or allocation might synchronise.
        torch.cuda._sleep(100_000_000)  # On any other stream, the op would read x before it is filled.
        result = sb.linear(x.copy_(source), weight)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


def test_a_Gpu_graph_outlives_larger_calls():
    skip_without_gpu()
    x, experts, ids, weights = make_case("exl3_moe").on("cuda")[:4]
    expected = [sb.moe(tokens, experts, ids, weights) for tokens in (x, x * 2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = sb.moe(x, experts, ids, weights)
    captured = sb.last_call().workspace_bytes
    sb.moe(x.repeat(400, 1), experts, ids.repeat(400, 1), weights.repeat(400, 1))
    assert sb.last_call().workspace_bytes > captured > 0
    torch.cuda.empty_cache()
    bystanders = torch.full((64, captured), 7, dtype=torch.uint8, device="cuda")
    for wanted in expected:
        graph.replay()
        assert torch.equal(result, wanted)
        x *= 2
    assert bystanders.eq(7).all()
