"""Offsets past 2^31 elements: in the caller's tensors through strides, and in workspaces through size."""

import math
import mmap

import pytest
import torch
from torch import float16, float32, int32

import samebits as sb
from support.op_calls import (
    ROWS,
    bits,
    differing,
    every_op,
    every_op_on_rows,
    op_call,
    poison,
    record,
    tiled,
    wait,
    wrong_copies,
    wrong_variants,
)
from support.running import skip_without_gpu
from support.torch_cases import Case, fp8_matrices, normal

GIB = 2**30
MAP_NORESERVE = 0x4000
# Their rows pass a grid's 65,535. Attention searches all requests in each block, so more would be slow.
MANY_REQUESTS = 16_400


@pytest.fixture(scope="module", autouse=True)
def memory_given_back():
    yield
    torch.cuda.empty_cache()


def skip_without_gpu_memory(needed):
    skip_without_gpu()
    unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if torch.cuda.mem_get_info()[0] + unused < needed:
        pytest.skip(f"needs {needed // GIB} GiB of GPU memory")


def far_memory(device):
    """Room for 2^32 elements of any tensor. Only the pages that a test touches take host memory.

    An offset that wraps to a negative one stays in the allocation, so it fails one test and not the process.
    """
    before, size = 8 * GIB, 25 * GIB
    if device != "cpu":
        skip_without_gpu_memory(size + GIB)
        return torch.empty(size, dtype=torch.uint8, device=device)[before:]
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    except OSError as error:
        pytest.skip(f"cannot reserve {size // GIB} GiB of addresses: {error}")
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)[before:]


def spread(memory, tensor, axis, distance):
    """A copy whose last index on `axis` lies at least `distance` elements from its first."""
    outermost = tensor.movedim(axis, 0).contiguous()
    stride = (distance // (len(outermost) - 1) + outermost[0].numel()) // 256 * 256 + 256
    return (
        memory.view(tensor.dtype)
        .as_strided(outermost.shape, (stride, *outermost.stride()[1:]))
        .movedim(0, axis)
    )


def wrong_far_views(call, device):
    """Also counts the views that were taken."""
    memory, expected, problems, taken = far_memory(device), call.results(), [], 0
    for key, tensor in call.tensors.items():
        for axis in (axis for axis in range(tensor.ndim - 1) if tensor.shape[axis] > 1):
            try:
                call.with_tensors({key: spread(memory, tensor, axis, 0)}).variants()
            except sb.InvalidArgument:
                continue  # It is the gaps that the op refuses, not their size.
            view = spread(memory, tensor, axis, 2**32)
            taken += 1
            for variant in call.with_tensors({key: view}).variants():
                bits(view).copy_(bits(tensor))
                wait(device)
                results = call.copy().with_tensors({key: view}).run(variant)
                problems += [
                    f"{variant}: {name} with axis {axis} of {key}" for name in differing(results, expected)
                ]
            poison(view)
    return problems, taken


@every_op
def test_strides_reach_past_2_to_the_32(name, device):
    problems, taken = wrong_far_views(op_call(name, device), device)
    assert problems == []
    assert taken > 0


def test_exl3_experts_lie_past_2_to_the_32(device):
    call, skipped, unit = op_call("exl3_moe", device), 2**32, 512
    near, table = call.tensors["trellises"], call.tensors["table"].clone()
    trellises = far_memory(device).view(torch.int16)[: skipped + len(near)]
    trellises[skipped:] = near
    table[..., 0] += skipped // unit
    wait(device)
    assert wrong_variants(call.with_tensors({"trellises": trellises, "table": table}), call.results()) == []


@every_op_on_rows
def test_a_huge_Gpu_batch_has_the_bits_of_its_rows_alone(name):
    skip_without_gpu_memory(48 * GIB)
    call = op_call(name, "cuda")
    largest = max(call.tensors[key].numel() for key in call.copy_axes())
    is_narrow = largest < 256 * ROWS  # Too many rows would be needed.
    copies = MANY_REQUESTS if is_narrow or "qo_indptr" in call.tensors else 2**31 // largest + 1000
    problems = wrong_copies(call, copies)
    assert problems == []


def wide_experts(kind):
    def projection(outputs, inputs):
        if kind == "dense":
            return normal(12, outputs, inputs, deviation=0.03)
        if kind == "fp8":
            return sb.Fp8Weight(*fp8_matrices(12, outputs, inputs)[:2])
        trellises = torch.randint(-(2**15), 2**15, (12, inputs // 16, outputs // 16, 48), dtype=torch.int16)
        scales = normal(inputs, dtype=float16, deviation=0.03), normal(outputs, dtype=float16)
        return [sb.Exl3Weight(trellis, *scales) for trellis in trellises]

    torch.manual_seed(0)
    experts = sb.Experts(projection(128, 4096), projection(128, 4096), projection(4096, 128))

    def make(rows):
        weights, ids = torch.rand(rows, 12).topk(10)
        arguments = [normal(rows, 4096), experts, ids.to(int32), weights]
        return Case(lambda *given: sb.moe(*given, float32, capacity=2**16), arguments, [])

    return record(make)


def long_request(call, tokens):
    """Of a delta net."""
    rows = {key: tiled(call.tensors[key], 0, tokens // ROWS) for key in call.row_axes}
    positions = torch.arange(tokens, dtype=int32, device=rows["positions"].device)
    ends = {key: call.tensors[key] * (tokens // ROWS) for key in ("qo_indptr", "settled_after")}
    return call.with_tensors(rows | ends | {"positions": positions})


def unaligned_rows(call):
    a = call.tensors["a"]
    return call.with_tensors({"a": a.new_empty(a.numel() + 1)[1:].view(a.shape).copy_(a)})


def copies_for(elements_of_a_row, rows=ROWS):
    return math.ceil(2**31 / elements_of_a_row / rows * 1.001)


def workspace_case(name, device):
    """A call, how many copies of it take the workspace past 2^31 elements, and a change to their batch."""
    if name.endswith("_moe"):
        return wide_experts(name.removesuffix("_moe")).to(device), 2**16 // ROWS, lambda batch: batch
    call = op_call(name, device)
    if name == "dense_gemm":  # Rows are realigned into 128 elements each.
        return call, copies_for(128), unaligned_rows
    if name == "paged_attention":  # Each segment of the longest context has sums of its own.
        row = call.tensors["q"][0].numel() * sb.attention_segments(2**20, 64)
        return call.with_options(max_kv_length=2**20), copies_for(row), lambda batch: batch
    return long_request(call, 1000), copies_for(call.tensors["z"].shape[1], 1000), lambda batch: batch


WORKSPACE_OPS = ["dense_moe", "fp8_moe", "exl3_moe", "dense_gemm", "paged_attention", "gated_delta_net"]


@pytest.mark.parametrize("name", WORKSPACE_OPS)
def test_a_huge_Gpu_workspace_changes_no_bit(name):
    skip_without_gpu_memory(64 * GIB)
    torch.cuda.empty_cache()
    call, copies, change = workspace_case(name, "cuda")
    wait("cuda")
    problems = wrong_copies(call, copies, change)
    assert problems == []
