"""What requests share: the pages and saved states of their prefixes, and the time of a step."""

import random

import pytest

from samebits._native import Request, Sampling
from support.checkpoints import MODELS
from support.hybrid_checkpoints import qwen3_5, short_qwen4_exp
from support.native_requests import alone, engine_for, load, promised, text

LLAMA = MODELS / "llama"


def reused(completions):
    return [completion.reused_tokens for completion in completions]


@pytest.mark.parametrize("options", [{}, {"chunk": 20}, {"max_streams": 2}])
@pytest.mark.parametrize("make", [None, qwen3_5])
def test_samples_of_one_prompt_compute_its_pages_once(make, options, device, saved):
    folder = saved(make) if make else LLAMA
    requests = [Request(text(50), max_tokens=3, sampling=Sampling(temperature=1, seed=n)) for n in range(4)]
    engine = engine_for(load(folder, device), **options)
    engine.complete([Request(text(20), max_tokens=1)])
    got = engine.complete(requests)
    assert promised(got) == promised(alone(folder, requests))
    assert reused(got) == ([12, 40, 40, 40] if make else [16, 48, 48, 48])


@pytest.mark.parametrize("chunk", [12, 15, 16, 31, 62, 126, 512])
@pytest.mark.parametrize("length", [17, 33, 65, 129])
def test_a_page_is_reused_in_the_step_that_fills_it(length, chunk, device):
    engine = engine_for(load(LLAMA, device), chunk=chunk, graphs=True)
    for seed in range(3):  # The later ones replay graphs.
        requests = [Request(text(length, seed), max_tokens=2)] * 8
        got = engine.complete(requests)
        assert promised(got) == promised(alone(LLAMA, requests[:1])) * 8
        assert reused(got) == [0] + [length - 1] * 7


def test_a_prompt_does_not_take_the_schedules_of_decoding(device):
    engine = engine_for(load(LLAMA, device))
    engine.complete([Request(text(200), max_tokens=1)])
    assert engine.stats().variants["fused_attention"] == ["twin" if device == "cpu" else "in_turn"]


def test_samples_hold_one_copy_of_their_prompt(device):
    engine = engine_for(load(LLAMA, device), max_streams=4, cache_tokens=160)
    for _ in range(5):
        engine.submit(Request(text(50), max_tokens=8))
    engine.step()
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used_tokens, stats.max_length) == (4, 1, 48 + 4 * 16, 160)


@pytest.mark.parametrize("make", [None, qwen3_5])
def test_only_equal_salts_share(make, device, saved):
    engine = engine_for(load(saved(make) if make else LLAMA, device))
    got = engine.complete([Request(text(20), max_tokens=1, cache_salt=salt) for salt in ["", "a", "b"] * 2])
    assert reused(got) == [0] * 3 + [12 if make else 16] * 3
    assert promised(got) == promised(got[:1]) * 6


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("make", [qwen3_5, short_qwen4_exp])
def test_each_turn_of_a_hybrids_chat_goes_on_from_the_last(make, drafts, device, saved):
    model = load(saved(make), device)
    engine = engine_for(model, **({"draft_tokens": 3, "draft_model": model} if drafts else {}))
    prompt, requests, got = text(20), [], []
    for turn in range(3):
        requests.append(Request(prompt, max_tokens=13))
        got += engine.complete(requests[-1:])
        prompt = prompt + got[-1].tokens + text(5, turn)
    assert promised(got) == promised(alone(saved(make), requests))
    assert (reused(got), engine.stats().saved_states) == ([0, 12, 28], 3)
    # The draft model's state was restored too, or it would guess wrong.
    assert [each.accepted_tokens for each in got] == [9 if drafts else 0] * 3


@pytest.mark.parametrize("make", [qwen3_5, short_qwen4_exp])
def test_a_hybrid_saves_within_one_pass_and_before_what_a_template_rewrites(make, device, saved):
    engine = engine_for(load(saved(make), device))
    # They save before, on and after a page boundary, and leave 8 to 11 rows to be replayed.
    for length, save in [(17, 8), (23, 12), (24, 16), (30, 20), (43, 32)]:
        prompt, steps = text(length, length), engine.stats().steps
        requests = [Request(prompt, max_tokens=3), Request(prompt[:-8] + text(9, 1), max_tokens=3)]
        got = engine.complete(requests[:1])
        assert engine.stats().steps - steps == 3
        got += engine.complete(requests[1:])
        assert promised(got) == promised(alone(saved(make), requests))
        assert reused(got) == [0, save]


def test_a_hybrid_stops_to_save_before_a_long_forced_answer(device, saved):
    requests = [Request(text(30), forced=text(20, n), max_tokens=21) for n in (1, 2)]
    got = engine_for(load(saved(qwen3_5), device)).complete(requests)
    assert promised(got) == promised(alone(saved(qwen3_5), requests))
    assert reused(got) == [0, 20]


def test_a_hybrid_saves_its_state_where_prompts_part(device, saved):
    requests = [Request(text(35) + text(20, user), max_tokens=2) for user in range(1, 5)]
    got = engine_for(load(saved(qwen3_5), device)).complete(requests)
    assert promised(got) == promised(alone(saved(qwen3_5), requests))
    assert reused(got) == [0, 0, 32, 32]


def test_saved_states_stay_right_among_cancellations(device, saved):
    folder, rng = saved(short_qwen4_exp), random.Random(3)
    requests = [Request(text(16, n % 3) + text(1 + n % 2 * 17, n), max_tokens=2) for n in range(6)]
    wanted = promised(alone(folder, requests))
    engine = engine_for(load(folder, device), max_streams=3, chunk=24, cache_tokens=512)
    which, ended = {}, []
    for _ in range(70):
        index, salt = rng.randrange(6), str(rng.randrange(12))
        which[engine.submit(Request(text(17), max_tokens=1, cache_salt=salt))] = None
        which[engine.submit(requests[index])] = index
        if rng.random() < 0.3:
            engine.cancel(rng.choice(list(which)[-4:]))
        for _ in range(2):
            ended += [each for each in engine.step() if each.completion and which[each.id] is not None]
    assert len(ended) > 40
    assert promised([each.completion for each in ended]) == [wanted[which[each.id]] for each in ended]
    assert sum(reused(each.completion for each in ended)) > 0


def test_saved_states_are_bounded_and_the_oldest_go_first(device, saved):
    engine = engine_for(load(saved(short_qwen4_exp), device), max_streams=1)
    requests = [Request(text(17), max_tokens=1, cache_salt=str(n)) for n in range(22)]
    engine.complete(requests[:18])
    full = engine.stats().cache_bytes
    engine.complete(requests[18:])
    assert (engine.stats().saved_states, engine.stats().cache_bytes) == (16, full)
    assert reused(engine.complete([requests[-1], requests[0]])) == [8, 0]


def steps_until_first_token(engine, request):
    """And the request's completion. Every other request must get a token in each of those steps."""
    others, id = engine.stats().running, engine.submit(request)
    for steps in range(1, 1000):
        step = {each.id: each for each in engine.step()}
        assert len(step.keys() - {id}) == others
        if id in step:
            return steps, step[id].completion
    raise AssertionError("the prompt made no progress")


def test_a_prompt_is_cut_only_while_others_decode(device):
    request, model = Request(text(120), max_tokens=1), load(LLAMA, device)
    counts = {}
    for stall in (0, 0.1, 1e-7, 5e-8):
        engine = engine_for(model, max_stall=stall, reuse_prefixes=False)
        assert steps_until_first_token(engine, request)[0] == 1
        engine.submit(Request([1], max_tokens=200))
        engine.step()
        counts[stall], got = steps_until_first_token(engine, request)
        assert promised([got]) == promised(alone(LLAMA, [request]))
    assert counts[0] == counts[0.1] <= 2 < counts[1e-7] < counts[5e-8] < 60, counts


def test_a_batch_of_short_prompts_takes_full_steps(device):
    requests = [Request(text(8, n), max_tokens=12) for n in range(40)]
    steps = []
    for stall in (0, 1e-7):
        engine = engine_for(load(LLAMA, device), max_stall=stall, chunk=128)
        engine.complete(requests)
        steps.append(engine.stats().steps)
    assert steps[0] == steps[1]
