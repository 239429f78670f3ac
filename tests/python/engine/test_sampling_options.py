"""Penalties, biases, masks, min-p, top log-probabilities and cuts: their arithmetic, in any schedule."""

import collections
import math
import random

import numpy as np
import pytest

import samebits
from samebits._native import Finish, Request, Sampling, TokenMasks
from support.checkpoints import MODELS
from support.hybrid_checkpoints import qwen3_5, short_qwen4_exp
from support.native_requests import alone, engine_for, load, promised, text

LLAMA = MODELS / "llama"
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
BIASES = {3: 2.5, 9: -math.inf, 200: 1.25}


def allowed_after(token):
    """A grammar. Its masks are shorter than the vocabulary."""
    return [each for each in range(192) if (each + token) % 3 == 0]


def mask_after(token):
    return sum(1 << each for each in allowed_after(token)).to_bytes(24, "little")


def run_with_grammar(engine, settings, delay=lambda: 0):
    """Puts each mask `delay()` steps after the token before it. Returns each request's Progress."""
    masks, due, seen = {}, collections.defaultdict(list), {}
    for each in settings:
        queue = TokenMasks() if each.get("masks") else None
        id = engine.submit(Request(**each | {"masks": queue}))
        seen[id] = []
        if queue:
            masks[id] = queue
            due[delay()].append((queue, each["prompt"][-1]))
    step = 0
    while not engine.idle():
        for queue, token in due.pop(step, []):
            queue.put(mask_after(token))
        step += 1
        for progress in engine.step():
            seen[progress.id].append(progress)
            if progress.id in masks and not progress.completion:
                [token] = progress.tokens
                due[step + delay()].append((masks[progress.id], token))
    return list(seen.values())


def completions(streams):
    return [stream[-1].completion for stream in streams]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def mixed_settings(count, longest):
    rng = random.Random(1)
    extras = [{}, PENALTIES, {"logit_bias": BIASES}, {"min_p": 0.6}, PENALTIES | {"logit_bias": {5: 9, 6: 9}}]
    return [
        {
            "prompt": text(rng.choice([9, 25, 41])) + [4, 5, 6] * rng.randint(1, 3),
            "forced": [6, 3, 6][: rng.choice([0, 0, 3])],
            "max_tokens": rng.randint(4, longest),
            "sampling": Sampling(temperature=rng.choice([0, 0.9]), top_k=40, seed=index, **extras[index % 5]),
            "top_logprobs": rng.choice([0, 1, 20]),
            "score_prompt": index % 4 == 1,
            "masks": index % 3 == 2,
        }
        for index in range(count)
    ]


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_every_result_follows_from_the_raw_logits(device, temperature):
    prompt, rows, min_p = text(9), [], 0.3
    sampling = Sampling(temperature=temperature, min_p=min_p, logit_bias=BIASES, **PENALTIES)
    settings = {"prompt": prompt, "forced": [3, 3], "max_tokens": 40, "sampling": sampling, "top_logprobs": 5}
    settings |= {"masks": True, "on_logits": lambda row: rows.append(np.frombuffer(row, np.float32))}
    [got] = completions(run_with_grammar(engine_for(load(LLAMA, device)), [settings]))
    assert len(rows) == 40
    assert len(set(got.tokens[2:])) < 38
    for index, (raw, token) in enumerate(zip(np.float64(rows), got.tokens, strict=True)):
        before, logits = got.tokens[:index], raw.copy()
        for each, bias in BIASES.items():
            logits[each] += bias
        for each in {*prompt, *before}:
            logits[each] *= 1 / 1.3 if logits[each] > 0 else 1.3
        for each, count in collections.Counter(before).items():
            logits[each] -= 0.4 + 0.7 * count
        logits[np.isin(range(len(raw)), allowed_after((prompt + before)[-1]), invert=True)] = -np.inf
        if temperature:
            logits /= temperature
            logits[logits < logits.max() + math.log(min_p)] = -np.inf
            assert got.sampled_logprobs[index] == pytest.approx(log_softmax(logits)[token], abs=1e-4)
            assert logits[(got.choices + got.tokens[2:])[index]] > -np.inf
        else:
            assert (got.choices + got.tokens[2:])[index] == logits.argmax()
        best = np.argsort(-raw, kind="stable")[:5]
        assert got.logprobs[index] == pytest.approx(log_softmax(raw)[token], abs=1e-5)
        assert got.top_logprobs[index] == [(id, pytest.approx(log_softmax(raw)[id], abs=1e-5)) for id in best]

    [plain] = alone(LLAMA, [Request(prompt, forced=got.tokens, max_tokens=40)])
    assert (got.logprobs, got.logits_sha256) == (plain.logprobs, plain.logits_sha256)


@pytest.mark.parametrize("make", [None, qwen3_5, short_qwen4_exp])
def test_no_schedule_and_no_late_mask_changes_a_bit(make, device, saved):
    folder = saved(make) if make else LLAMA
    settings = mixed_settings(6, 8) if make else mixed_settings(15, 24)
    solo = engine_for(load(folder), max_streams=1, reuse_prefixes=False)
    wanted = promised(completions(run_with_grammar(solo, settings)))
    model, rng, happened = load(folder, device), random.Random(2), collections.Counter()
    for options in (
        {"graphs": True},
        {"chunk": 7, "cache_tokens": 96 if make else 80, "draft_tokens": 3, "graphs": False},
        {"max_streams": 4, "draft_tokens": 2, "draft_model": model, "graphs": True},
    ):
        engine = engine_for(model, **options)
        streams = run_with_grammar(engine, settings, lambda: rng.choice([0, 0, 1, 4]))
        assert promised(completions(streams)) == wanted
        for stream, whole in zip(streams, wanted, strict=True):
            for name in ("tokens", "logprobs", "sampled_logprobs", "top_logprobs", "prompt_top_logprobs"):
                assert [each for progress in stream for each in getattr(progress, name)] == whole[name]
            assert stream[0].prompt_logprobs == whole["prompt_logprobs"]
        happened["preemptions"] += engine.stats().preemptions
        for name in ("reused_tokens", "drafted_tokens", "accepted_tokens"):
            happened[name] += sum(getattr(completion, name) for completion in completions(streams))
    assert min(happened.values()) > 0, happened


def test_adjusted_requests_accept_and_reject_drafts(device):
    sampling = Sampling(temperature=1, logit_bias={5: 3}, repetition_penalty=1.1, frequency_penalty=0.3)
    requests = [Request([5] * 9, max_tokens=60, sampling=sampling, top_logprobs=2)]
    model = load(LLAMA, device)
    [got] = engine_for(model, draft_tokens=4, draft_model=model).complete(requests)
    assert promised([got]) == promised(alone(LLAMA, requests))
    assert 0 < got.accepted_tokens < got.drafted_tokens


def test_a_replay_with_all_of_its_masks_takes_one_step(device):
    settings = {"prompt": text(5), "max_tokens": 20, "sampling": Sampling(temperature=1, **PENALTIES)}
    [generated] = completions(run_with_grammar(engine_for(load(LLAMA)), [settings | {"masks": True}]))
    masks, engine = TokenMasks(), engine_for(load(LLAMA, device))
    for token in [settings["prompt"][-1], *generated.tokens[:-1]]:
        masks.put(mask_after(token))
    [replayed] = engine.complete([Request(**settings, forced=generated.tokens, masks=masks)])
    assert promised([replayed]) == [promised([generated])[0] | {"choices": generated.tokens}]
    assert engine.stats().steps == 1


def test_a_mask_that_never_comes_holds_up_nobody(device):
    engine, masks = engine_for(load(LLAMA, device)), TokenMasks()
    stuck = engine.submit(Request(text(20), masks=masks))
    other = engine.submit(Request(text(20), max_tokens=6))
    assert [[each.id for each in engine.step()] for _ in range(8)] == [[other]] * 6 + [[], []]
    assert (engine.stats().steps, engine.stats().running) == (6, 1)
    masks.put(b"")
    [ended] = engine.step()
    assert (ended.id, ended.tokens, ended.completion.finish) == (stuck, [], Finish.invalid_logits)
    assert engine.idle()


def test_a_request_can_be_cancelled_while_its_step_waits_for_its_mask(device):
    plain = Request(text(7), max_tokens=5, top_logprobs=3)
    engine, masks = engine_for(load(LLAMA, device)), TokenMasks()
    masks.put(mask_after(0))
    masked = engine.submit(Request(text(3), masks=masks))
    engine.submit(plain)
    engine.step()
    assert len(engine.cancel(masked).tokens) == 1
    last = [engine.step() for _ in range(4)][-1]
    assert promised([last[0].completion]) == promised(alone(LLAMA, [plain]))


def test_a_prompt_is_scored_like_forced_tokens_and_changes_nothing_else(device):
    prompt, engine = text(50), engine_for(load(LLAMA, device), chunk=16)
    settings = {"max_tokens": 4, "top_logprobs": 3, "sampling": Sampling(**PENALTIES)}
    plain, scored, single = engine.complete(
        [
            Request(prompt, **settings),
            *(Request(each, score_prompt=True, **settings) for each in (prompt, [1])),
        ]
    )
    [forced] = alone(LLAMA, [Request(prompt[:1], forced=prompt[1:], max_tokens=49, top_logprobs=3)])
    of_prompt = {"prompt_logprobs": forced.logprobs, "prompt_top_logprobs": forced.top_logprobs}
    assert promised([scored]) == [promised([plain])[0] | of_prompt]
    assert (single.prompt_logprobs, len(single.tokens)) == ([], 4)


def test_a_cut_gives_what_a_shorter_request_gives(device, saved):
    folder = saved(short_qwen4_exp)
    settings = {"forced": [1, 2], "top_logprobs": 2, "record_experts": True, "record_blocks": True}
    model = load(folder, device)
    engine = engine_for(model, draft_tokens=3, draft_model=model)
    id = engine.submit(Request(text(5), max_tokens=30, **settings))
    for _ in range(3):
        engine.step()
    reached = engine.cancel(id)
    counts = [2, 5, len(reached.tokens)]
    wanted = alone(folder, [Request(text(5), max_tokens=count, **settings) for count in counts])
    assert promised([reached.cut(count) for count in counts]) == promised(wanted)
    assert (reached.cut(1).choices, reached.cut(1).finish) == (reached.choices[:1], Finish.stop_string)
    assert reached.cut(0).logits_sha256.startswith("e3b0c442")  # Of no bytes.
    with pytest.raises(samebits.InvalidArgument, match="cannot be cut to 31"):
        reached.cut(31)


def test_unused_options_run_no_op_and_take_no_memory(device):
    engine = engine_for(load(LLAMA, device))
    engine.complete([Request(text(5), max_tokens=3, sampling=Sampling(min_p=0.5))])  # It is greedy.
    plain = engine.stats()
    engine.complete([Request(text(5), max_tokens=3, sampling=Sampling(**PENALTIES))])
    assert engine.stats().variants.keys() - plain.variants.keys() == {"adjust_logits", "top_logprobs"}
    assert engine.stats().working_bytes > plain.working_bytes


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be from 0.01 to 100"),
        ({"presence_penalty": math.nan}, "presence_penalty must be from -2 to 2"),
        ({"frequency_penalty": 3}, "frequency_penalty must be from -2 to 2"),
        ({"logit_bias": {1: math.inf}}, "logit_bias must be from -100 to 100"),
        ({"logit_bias": {10**6: 1}}, "logit_bias names token 1000000"),
    ],
)
def test_a_bad_setting_is_refused(sampling, message):
    with pytest.raises(samebits.InvalidArgument, match=message):
        engine_for(load(LLAMA)).check(Request([1], sampling=Sampling(**sampling)))


def test_other_bad_input_is_refused():
    with pytest.raises(samebits.InvalidArgument, match="top_logprobs must be from 0 to 20"):
        engine_for(load(LLAMA)).check(Request([1], top_logprobs=21))
    with pytest.raises(samebits.InvalidArgument, match="whole 32-bit words, not 3 bytes"):
        TokenMasks().put(b"abc")
    with pytest.raises(samebits.InvalidArgument, match="max_stall must be finite"):
        engine_for(load(LLAMA), max_stall=-1)
