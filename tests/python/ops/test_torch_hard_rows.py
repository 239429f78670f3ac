"""Rows that are absent, skipped or not finite, and stale memory beside the rows that count."""

import math

import pytest
import torch

import samebits as sb
from support.op_calls import (
    ROWS,
    bits,
    differing,
    every_op_on_rows,
    op_call,
    poison,
    wait,
    wrong_copies,
    wrong_variants,
)
from support.torch_cases import CONTEXT, EXPERTS, PAGE, slots_of

every_format = pytest.mark.parametrize("name", ["dense_moe", "fp8_moe", "exl3_moe"])


@every_op_on_rows
def test_a_row_has_its_own_bits_at_any_place_of_a_batch(name, device):
    call = op_call(name, device)
    assert [problem for copies in (2, 13, 52) for problem in wrong_copies(call, copies)] == []


@every_op_on_rows
def test_no_rows_and_no_requests_change_no_state(name, device):
    call = op_call(name, device)
    states = {key: call.tensors[key] for key in call.states}
    nothing = call.repeated(0).with_tensors(states)
    nothing = nothing.with_tensors({key: torch.empty_like(nothing.tensors[key]) for key in call.row_axes})
    assert all(nothing.tensors[key].data_ptr() == 0 for key in call.row_axes)
    assert wrong_variants(nothing, states) == []


def hard_values(dtype):
    if dtype == torch.bool:
        return [True]
    if dtype.is_floating_point:
        extremes = [math.nan, torch.finfo(dtype).max, torch.finfo(dtype).smallest_normal / 2]
        return extremes if dtype.itemsize == 1 else [*extremes, math.inf, -math.inf]
    return [-1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]


def has_the_cpus_bits(device):
    return device != "cpu" and sb._native.arithmetic_profile(0) == sb._native.arithmetic_profile(-1)


@every_op_on_rows
def test_an_extreme_row_stays_in_its_row(name, device):
    """It is the last of the second request, so that not even a causal op may pass it on."""
    alone, row = op_call(name, device), 2 * ROWS - 1
    batch = alone.repeated(3)
    others = torch.tensor([i for i in range(3 * ROWS) if i != row], device=device)

    def beside(results):
        return {
            key: bits(result).index_select(batch.row_axes[key], others)
            if key in batch.row_axes
            else alone.by_copy(key, result, 3)[::2]
            for key, result in results.items()
        }

    plain, problems, has_mattered = batch.results(), [], False
    for key in batch.row_inputs:
        dtype = batch.tensors[key].dtype
        for value in hard_values(dtype):
            spoiled, what = batch.copy(key), f"after a row of {value} in {key}"
            bits(spoiled.rows(key, row, 1)).copy_(bits(torch.tensor([value], dtype=dtype)))
            results = spoiled.results()
            has_mattered |= bool(differing(results, plain))
            problems += [
                f"other rows of {wrong} {what}" for wrong in differing(beside(results), beside(plain))
            ]
            problems += wrong_variants(spoiled, results, what)
            if has_the_cpus_bits(device):
                on_cpu = {key: result.to(device) for key, result in spoiled.to("cpu").run().items()}
                problems += [f"not the CPU's {wrong} {what}" for wrong in differing(results, on_cpu)]
    assert problems == []
    assert has_mattered


def unread_parts(name, call):
    """For each tensor of a cache or a state, a mask over its leading axes."""
    if "k_cache" in call.tensors:
        unread = torch.ones(call.tensors["k_cache"].shape[:2], dtype=torch.bool)
        if name == "paged_attention":
            read = slots_of(torch.arange(CONTEXT))
        else:
            slots, counts = call.tensors["slots"].cpu(), call.tensors["counts"].cpu()
            read = slots[torch.arange(slots.shape[1]) < counts[:, None]]
        unread.view(-1)[read] = False
        return {"k_cache": unread, "v_cache": unread}
    if call.states:  # The request is at its start.
        return {key: torch.ones(len(call.tensors[key]), dtype=torch.bool) for key in call.states}
    unread = torch.ones(call.tensors["index_cache"].shape[0], PAGE // 4, dtype=torch.bool)
    unread.view(-1)[slots_of(torch.arange(CONTEXT)) // 4] = False
    return {"index_cache": unread}


CACHE_READERS = ["paged_attention", "sparse_attention", "sparse_partials", "index_scores", "index_select"]


@pytest.mark.parametrize("name", [*CACHE_READERS, "index_prepare", "causal_conv", "gated_delta_net"])
@pytest.mark.parametrize("leftover", [math.nan, math.inf, -3e38])
def test_leftovers_in_a_cache_or_state_change_no_bit(name, leftover, device):
    call = op_call(name, device)
    expected = {key: result for key, result in call.results().items() if key in call.row_axes}
    for key, unread in unread_parts(name, call).items():
        call.tensors[key][unread.to(device)] = leftover
    assert wrong_variants(call, expected) == []


def spoil_experts(call, chosen):
    for key, tensor in call.tensors.items():
        if key not in call.row_axes and tensor.is_floating_point():
            poison(tensor[chosen])
    wait(tensor.device.type)


@every_format
def test_an_idle_expert_reaches_no_result(name, device):
    call = op_call(name, device)
    call.tensors["ids"][:] = torch.tensor([2, 1])
    expected = call.results()
    spoil_experts(call, 0)  # The one that a skipped slot might fall back on.
    assert wrong_variants(call, expected) == []


@every_format
@pytest.mark.parametrize("skip", [-1, EXPERTS, -(2**31), 2**31 - 1])
def test_a_skipped_slot_adds_nothing(name, skip, device):
    call = op_call(name, device).without("shared", "shared_gate", "fc1", "activated", "fc2")
    ids, weights = call.tensors["ids"], call.tensors["weights"]
    ids[:, 1] = 2
    expected = call.with_tensors({"ids": ids[:, 1:], "weights": weights[:, 1:]}).results()
    ids[:, 0], weights[:, 0] = skip, math.nan
    spoil_experts(call, 0)
    assert wrong_variants(call, expected) == []

    ids[:] = skip
    spoil_experts(call, slice(None))
    poison(call.tensors["x"])
    assert wrong_variants(call, {"out": torch.zeros_like(expected["out"])}) == []


@every_format
def test_a_route_may_pass_f16_before_its_weight_brings_it_back(name, device):
    call, factor = op_call(name, device), 2**14
    call = call.with_tensors({"out": call.tensors["out"].half(), "x": 4 * call.tensors["x"]})
    expected = {"out": call.results()["out"]}
    assert expected["out"].isfinite().all()
    if name == "exl3_moe":
        call.tensors["hidden_scales"][:, 2] *= factor
    else:
        for key in {"dense_moe": ["down", "down_bias"], "fp8_moe": ["down_scale"]}[name]:
            call.tensors[key] *= factor
    call.tensors["weights"] /= factor
    wait(device)
    assert call.results()["fc2"].abs().max() > torch.finfo(torch.float16).max
    assert wrong_variants(call, expected) == []
