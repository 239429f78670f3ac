"""Steps that are queued before the last one's results have arrived. With `graphs`, a CPU takes them too."""

import random
from collections import Counter

import pytest

from samebits._native import Finish, Request, Sampling, TokenMasks
from support.checkpoints import MODELS
from support.hybrid_checkpoints import qwen3_5, short_qwen4_exp
from support.native_requests import alone, engine_for, load, promised, text
from support.small_checkpoints import small_dense, small_hybrid

LLAMA = MODELS / "llama"


def counts(engine):
    return engine.stats().steps, engine.stats().early_steps


def allowing_all(tokens):
    masks = TokenMasks()
    for _ in range(tokens):
        masks.put(b"\xff" * 32)
    return masks


@pytest.mark.parametrize(
    ("settings", "options", "early"),
    [
        (dict, {}, 5),
        (lambda: {"top_logprobs": 3, "score_prompt": True}, {}, 5),
        (lambda: {"sampling": Sampling(temperature=1, min_p=0.3, logit_bias={7: 3})}, {}, 5),
        (lambda: {"sampling": Sampling(presence_penalty=1)}, {}, 0),
        (lambda: {"masks": allowing_all(6)}, {}, 0),
        (dict, {"graphs": False}, 0),
    ],
    ids=["plain", "logprobs", "bias", "penalty", "masks", "no graphs"],
)
def test_which_steps_are_early_and_none_goes_past_max_tokens(settings, options, early, device):
    def requests():
        return [Request(text(5), max_tokens=6), Request(text(9, 1), max_tokens=6, **settings())]

    engine = engine_for(load(LLAMA, device), **{"graphs": True} | options)
    assert promised(engine.complete(requests())) == promised(alone(LLAMA, requests()))
    assert counts(engine) == (6, early)


@pytest.mark.parametrize(
    ("make", "drafts", "early"), [(qwen3_5, 0, 3), (qwen3_5, 2, 0), (short_qwen4_exp, 0, 0)]
)
def test_drafts_and_look_ups_wait_for_their_tokens(make, drafts, early, device, saved):
    requests = [Request(text(5), max_tokens=4)]
    engine = engine_for(load(saved(make), device), graphs=True, draft_tokens=drafts)
    assert promised(engine.complete(requests)) == promised(alone(saved(make), requests))
    assert engine.stats().early_steps == early


@pytest.mark.parametrize("stops", [False, True])
def test_a_page_that_an_early_row_fills_is_reused_unless_that_row_is_dropped(stops, device):
    prompt = text(15)
    [first] = alone(LLAMA, [Request(prompt, max_tokens=2)])
    engine = engine_for(load(LLAMA, device), graphs=True)
    [got] = engine.complete([Request(prompt, max_tokens=2, stop_tokens=first.tokens[:stops])])
    assert got.finish == (Finish.stop_token if stops else Finish.max_tokens)
    stats = engine.stats()
    assert (engine.idle(), stats.running, stats.used_tokens) == (True, 0, 0)

    requests = [Request(prompt + first.tokens, max_tokens=2)]
    [got] = engine.complete(requests)
    assert promised([got]) == promised(alone(LLAMA, requests))
    assert got.reused_tokens == (0 if stops else 16)
    assert counts(engine) == ((3, 1) if stops else (4, 2))


def random_request(rng):
    prompt = text(rng.choice([0, 20, 40])) + rng.choices(range(8), k=rng.randint(1, 12))
    kind = rng.choice([{}] * 6 + [{"min_p": 0.5}, {"logit_bias": {3: 4}}, {"frequency_penalty": 1}])
    forced = rng.choices(range(8), k=rng.choice([0, 0, 0, 3]))
    return Request(
        prompt,
        forced=forced,
        max_tokens=rng.randint(max(len(forced), 1), 24),
        stop_tokens=rng.sample(range(64), 3),
        sampling=Sampling(temperature=rng.choice([0, 1]), seed=rng.getrandbits(64), **kind),
        top_logprobs=rng.choice([0, 0, 2]),
        score_prompt=rng.random() < 0.1,
    )


@pytest.mark.parametrize("cache_tokens", [160, 0])
@pytest.mark.parametrize("make", [small_dense, small_hybrid])
def test_requests_that_come_stop_and_are_cancelled_keep_their_bits(make, cache_tokens, device, saved):
    rng = random.Random(cache_tokens)
    requests = [random_request(rng) for _ in range(200)]
    arrivals = list(zip(requests, alone(saved(make), requests), strict=True))
    engine = engine_for(
        load(saved(make), device), graphs=True, max_streams=9, chunk=40, cache_tokens=cache_tokens
    )
    live, happened = {}, Counter()
    while arrivals or live:
        while arrivals and rng.random() < 0.45:
            request, expected = arrivals.pop()
            live[engine.submit(request)] = expected
        if live and rng.random() < 0.05:
            id_ = rng.choice(list(live)[:9])
            reached = engine.cancel(id_)
            assert reached.running_hashes == live.pop(id_).running_hashes[: len(reached.tokens)]
            happened[reached.finish] += 1
        for progress in engine.step():
            if got := progress.completion:
                assert promised([got]) == promised([live.pop(progress.id)])
                happened.update([got.finish, *["reuse"] * (got.reused_tokens > 0)])
        assert engine.stats().running + engine.stats().waiting == len(live)
    stats = engine.stats()
    assert (
        min(happened[each] for each in (Finish.cancelled, Finish.stop_token, Finish.max_tokens, "reuse")) > 5
    )
    assert stats.steps / 4 < stats.early_steps < stats.steps
    assert (stats.preemptions > 0, stats.used_tokens) == (cache_tokens > 0, 0)
