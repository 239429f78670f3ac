"""Any tensor of any op may be a view: the op gives the bits of a packed copy, or refuses it by name."""

import itertools

import pytest
import torch

import samebits as sb
from support.op_calls import bits, differing, every_op, op_call, poison, wait
from support.running import skip_without_gpu

# Where the C++ op, which words the refusal, has another name for a field.
FIELDS = {
    "fp8_linear": {"weight": "b", "scale": "b_scale"},
    "add_rms_norm_quantize": {"normed": "out"},
    "hyper_gates": {"out": "low"},
    "index_prepare": {"out": "q_out"},
    "index_select": {"out": "blocks"},
    "token_select": {"out": "tokens"},
    "expand_blocks": {"out": "list"},
    "resolve_slots": {"out": "slots"},
}


def is_named(op, tensor, refusal):
    field = tensor.partition("[")[0]
    words = str(refusal).partition(": ")[2].replace(".", "_")
    return field in words or FIELDS.get(op, {}).get(field, field) in words


def strides_of(shape, order, gaps):
    """With the axes nested in this order, and `gaps[axis]` unused elements after each index of an axis."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride + gaps.get(axis, 0)
        stride = strides[axis] * shape[axis]
    return strides


def layouts(shape):
    """Strides, and an offset in elements."""
    axes = list(range(len(shape)))
    yield from ((strides_of(shape, axes, {}), offset) for offset in (1, 4))
    for axis in axes:
        yield from ((strides_of(shape, axes, {axis: gap}), 0) for gap in (1, 16))
    for axis in axes[:-1]:
        yield strides_of(shape, [*axes[:axis], axis + 1, axis, *axes[axis + 2 :]], {}), 0


@every_op
def test_a_view_gives_the_packed_bits_or_is_refused(name, device):
    call, problems, taken = op_call(name, device), [], 0
    expected = call.results()
    for key, tensor in call.tensors.items():
        for strides, offset in layouts(tensor.shape):
            size = offset + max(map(int.__mul__, strides, tensor.shape)) + 64
            memory = poison(tensor.new_empty(size))
            view = memory.as_strided(tensor.shape, strides, offset)
            where = f"with {key} at offset {offset}, strides {strides}"
            try:
                variants = call.with_tensors({key: view}).variants()
            except sb.InvalidArgument as refusal:
                problems += [] if is_named(name, key, refusal) else [f"'{refusal}' {where}"]
                continue
            taken += not view.is_contiguous()
            for variant in variants:
                bits(view).copy_(bits(tensor))
                wait(device)
                results = call.copy().with_tensors({key: view}).run(variant)
                problems += [f"{variant}: {wrong} {where}" for wrong in differing(results, expected)]
            poison(view)
            problems += [] if bits(memory).eq(-1).all() else [f"a stray write {where}"]
    assert problems == []
    assert taken > 0


@every_op
def test_a_broadcast_input_gives_the_packed_bits_or_is_refused(name, device):
    call, problems = op_call(name, device), []
    for key, tensor in call.tensors.items():
        for axis in (axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1):
            view = tensor.clone().narrow(axis, 0, 1).expand_as(tensor)
            packed, where = view.contiguous(), f"with axis {axis} of {key} broadcast"
            try:
                variants = call.with_tensors({key: view}).variants()
            except sb.InvalidArgument as refusal:
                problems += [] if is_named(name, key, refusal) else [f"'{refusal}' {where}"]
                continue
            if key in call.written:
                problems.append(f"an output is taken {where}")
                continue
            wait(device)
            expected = call.with_tensors({key: packed}).results()
            for variant in variants:
                results = call.with_tensors({key: view}).results(variant)
                problems += [f"{variant}: {wrong} {where}" for wrong in differing(results, expected)]
    assert problems == []


@every_op
def test_an_output_that_overlaps_another_tensor_is_refused(name):
    call, taken = op_call(name, "cpu"), []
    for pair in itertools.combinations(call.tensors, 2):
        low, high = sorted(pair, key=lambda key: -call.tensors[key].nbytes)
        if not {low, high} & {*call.written}:
            continue
        memory = torch.zeros(2 * call.tensors[low].nbytes + 16, dtype=torch.uint8)
        views = {}
        for key, start in (low, 0), (high, 16):  # The same view might be a call in place.
            tensor = call.tensors[key]
            views[key] = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        try:
            call.with_tensors(views).variants()
            taken.append(pair)
        except sb.InvalidArgument as refusal:
            taken += [] if "overlap" in str(refusal) else [(pair, str(refusal))]
    assert taken == []


@every_op
def test_any_one_tensor_off_the_Gpu_is_refused(name):
    skip_without_gpu()
    call = op_call(name, "cuda")
    for key, tensor in call.tensors.items():
        with pytest.raises(sb.InvalidArgument, match=r"is on (cpu|cuda:0)"):
            call.with_tensors({key: tensor.cpu()}).run()
