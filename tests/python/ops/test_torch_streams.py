"""Every op and variant in graphs, on other streams and GPUs, and from several threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import samebits as sb
from support.op_calls import (
    ROWS,
    WEIGHT_OPS,
    bits,
    differing,
    every_op,
    every_op_on_rows,
    op_call,
    poison,
    wait,
    wrong_variants,
)
from support.running import skip_without_gpu
from support.torch_cases import case_names


def trials_of(call):
    """A copy for each variant, with rows of its own."""
    return {variant: call.copy(*call.row_inputs) for variant in call.variants()}


def run_all(trials):
    for variant, trial in trials.items():
        trial.run(variant)


def reload(trials, call):
    for trial in trials.values():
        for key in {*call.written, *call.row_inputs}:
            trial.tensors[key].copy_(call.tensors[key])


def wrong_trials(trials, expected):
    return [
        f"{variant}: {key}" for variant, trial in trials.items() for key in differing(trial.tensors, expected)
    ]


def captured(trials, device):
    """A function that replays them. The CPU has no graphs, and runs them again."""
    if device == "cpu":
        return lambda: run_all(trials)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all(trials)
    return graph.replay


@every_op_on_rows
def test_padding_in_a_replay_changes_no_live_row_and_no_state(name, device):
    alone = op_call(name, device)
    expected, batch = alone.results(), alone.repeated(2)
    trials = trials_of(batch)
    replay = captured(trials, device)
    replay()

    # The second request has left. Its rows hold NaN and -1, and its pages and state are still listed.
    for key in batch.row_inputs:
        poison(batch.rows(key, ROWS, ROWS))
    if "qo_indptr" in batch.tensors:
        batch.tensors["qo_indptr"][2] = ROWS
    reload(trials, batch)
    replay()
    problems = []
    for variant, trial in trials.items():
        live, padding = (
            {key: alone.by_copy(key, trial.tensors[key], 2)[i] for key in alone.written} for i in (0, 1)
        )
        problems += [f"{variant}: live rows of {key}" for key in differing(live, expected)]
        untouched = {key: alone.tensors[key] for key in alone.states}
        problems += [f"{variant}: padding wrote to {key}" for key in differing(padding, untouched)]
    assert problems == []


@every_op_on_rows
def test_a_Gpu_graph_outlives_a_larger_call(name):
    skip_without_gpu()
    call = op_call(name, "cuda")
    expected, trials = call.results(), trials_of(call)
    replay = captured(trials, "cuda")
    larger = call.repeated(200)
    for variant in larger.variants():
        larger.results(variant)
    torch.cuda.empty_cache()
    # They take the place of whatever was freed.
    bystanders = [
        poison(torch.empty(size, device="cuda")) for size in (2**10, 2**16, 2**22) for _ in range(4)
    ]
    reload(trials, call)
    replay()
    assert wrong_trials(trials, expected) == []
    assert all(bits(each).eq(-1).all() for each in bystanders)


@every_op
def test_all_Gpu_work_goes_to_the_current_stream(name):
    skip_without_gpu()
    call = op_call(name, "cuda")
    expected, trials = call.results(), trials_of(call)
    wait("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        run_all(trials)  # A first launch, copy or allocation might synchronise.
        reload(trials, call)
        for trial in trials.values():
            for key in call.row_inputs:
                poison(trial.tensors[key])
        wait("cuda")
        torch.cuda._sleep(40_000_000)  # Work on any other stream would now come before the reloading.
        reload(trials, call)
        run_all(trials)
    wait("cuda")
    assert wrong_trials(trials, expected) == []


def test_ops_run_on_a_Gpu_that_is_not_current():
    skip_without_gpu()
    if reason := sb._native.why_gpu_unusable(1):
        pytest.skip(reason)
    if sb._native.arithmetic_profile(0) != sb._native.arithmetic_profile(1):
        pytest.skip("the two GPUs have different arithmetic profiles")
    problems = []
    for name in case_names():
        expected = {key: result.to("cuda:1") for key, result in op_call(name, "cuda:0").results().items()}
        problems += wrong_variants(op_call(name, "cuda:1"), expected, f"of {name}")
        assert (sb.last_call().device, torch.cuda.current_device()) == ("cuda:1", 0)
    assert problems == []


def test_threads_on_their_own_streams_get_their_own_results(device):
    threads = 4
    together = threading.Barrier(threads, timeout=60)

    def work(call, expected):
        on_own_stream = (
            contextlib.nullcontext() if device == "cpu" else torch.cuda.stream(torch.cuda.Stream())
        )
        with on_own_stream:
            trials = trials_of(call)
            together.wait()
            for _ in range(3):
                reload(trials, call)
                run_all(trials)
            return wrong_trials(trials, expected)

    problems = []
    with ThreadPoolExecutor(threads) as pool:
        for name in case_names():
            call = op_call(name, device)
            # Sizes differ, so that a plan or workspace that strays to another thread is wrong there.
            calls = [call if name in WEIGHT_OPS else call.repeated(1 + 3 * i) for i in range(threads)]
            expected = [each.results() for each in calls]
            wait(device)
            problems += [f"{name}, {each}" for own in pool.map(work, calls, expected) for each in own]
    assert problems == []
