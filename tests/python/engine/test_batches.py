"""Batches, sampling and scoring through samebits.LLM."""

import dataclasses
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits
from samebits import LLM, Request
from support.checkpoints import MODELS, Checkpoint, Stored
from support.moe_checkpoints import qwen3_moe
from support.running import logits_of, skip_without_gpu

DENSE = MODELS / "qwen3"  # It has no tokenizer.
PROMPTS = [[5, 6, 7], [9] * 70, [9] * 66 + [1, 4], [9] * 65]
SAMPLING = {"temperature": 0.9, "top_k": 40, "top_p": 0.95}


def bits(result):
    return result.tokens, result.logprobs, result.sampled_logprobs, result.logits_sha256, result.experts


def generate(llm, prompts=PROMPTS, **options):
    return llm.generate(prompts, 10, **{"seed": range(len(prompts)), "stop_tokens": []} | SAMPLING | options)


@pytest.fixture(scope="module")
def llm():
    return LLM(DENSE, device="cpu")


@pytest.fixture(scope="module")
def alone():
    llm = LLM(DENSE, device="cpu", reuse_prefixes=False)
    return [bits(generate(llm, [prompt], seed=seed)[0]) for seed, prompt in enumerate(PROMPTS)]


@pytest.mark.parametrize(
    ("options", "took_effect"),
    [
        ({}, lambda stats, results: stats.most_streams == 4 and results[2].reused_tokens == 64),
        ({"streams": 2, "chunk": 7}, lambda stats, _: stats.most_streams == 2 and stats.steps > 20),
        ({"reuse_prefixes": False}, lambda _, results: results[2].reused_tokens == 0),
        ({"cache_tokens": 128}, lambda stats, _: stats.cache_tokens == 128),
        (
            {"draft": "ngram", "draft_tokens": 4},
            lambda _, results: sum(each.drafted_tokens for each in results) > 0,
        ),
        ({"draft": DENSE, "draft_tokens": 3}, lambda _, results: results[0].accepted_tokens > 5),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_the_engines_options_change_no_bit(options, took_effect, alone):
    llm = LLM(DENSE, device="cpu", **options)
    results = generate(llm)
    assert list(map(bits, results)) == alone
    assert took_effect(llm.stats(), results)


def test_a_planted_fault_changes_bits(alone):
    assert bits(generate(LLM(DENSE, device="cpu", fault="batch_rounding"))[0]) != alone[0]


def test_seeds_belong_to_prompts(llm, alone):
    first, second = generate(llm, [PROMPTS[0]] * 2, seed=0)
    assert bits(first) == bits(second) == alone[0]
    first, second = generate(llm, np.array([PROMPTS[0]] * 2), seed=np.array([1, 0]))
    assert first.tokens != second.tokens == alone[0][0]


def test_unseeded_samples_differ_and_record_their_seeds(llm):
    results = generate(llm, [PROMPTS[0]] * 4, seed=None) + generate(llm, [PROMPTS[0]], seed=None)
    assert len({tuple(result.tokens) for result in results}) == 5
    again = generate(llm, [PROMPTS[0]] * 5, seed=[result.settings.seed for result in results])
    assert list(map(bits, again)) == list(map(bits, results))
    assert llm.generate(PROMPTS[0], 1)[0].settings.seed == 0


def test_any_exception_keeps_finished_results(llm):
    with pytest.raises(ZeroDivisionError) as caught:
        llm.generate([Request([5], max_tokens=1), [6]], 9, stop_tokens=[], on_result=lambda *_: 1 / 0)
    assert [each and len(each.tokens) for each in caught.value.results] == [1, None]


def test_a_request_has_settings_of_its_own(llm, alone):
    own = Request(PROMPTS[3], max_tokens=10, seed=3, stop_tokens=[], **SAMPLING)
    stopped = dataclasses.replace(own, stop_tokens=[alone[3][0][2]])
    results = llm.generate([PROMPTS[0], own, stopped], 2, seed=8)
    assert (results[0].settings.temperature, results[0].sampled_logprobs) == (0, [0, 0])
    assert bits(results[1]) == alone[3]
    assert (results[2].tokens, results[2].finish) == (alone[3][0][:3], "stop_token")


def test_results_come_as_they_finish_and_a_callback_may_score(llm):
    seen = []
    requests = [Request([5], max_tokens=6), Request([6], max_tokens=2)]
    results = llm.generate(
        requests, on_result=lambda index, each: seen.append((index, llm.score(each).logprobs))
    )
    assert seen == [(1, results[1].logprobs), (0, results[0].logprobs)]
    assert pickle.loads(pickle.dumps(results)) == results
    assert results[0].text is None


def test_hashing_can_be_skipped(llm, alone):
    [result] = generate(llm, PROMPTS[:1], hash_logits=False)
    assert (result.tokens, result.logits_sha256) == (alone[0][0], None)


def test_threads_share_an_llm(llm, alone):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: bits(generate(llm, [PROMPTS[i]], seed=i)[0]), range(4))) == alone


def test_a_step_cannot_be_entered_twice(llm):
    with pytest.raises(samebits.Error, match="from within its own step"):
        llm.logits([1, 2], lambda _: llm.generate([1]))
    assert len(llm.generate([5], 2, stop_tokens=[])[0].tokens) == 2


def test_ctrl_c_keeps_finished_results(alone):
    llm = LLM(DENSE, device="cpu")
    requests = [Request([5], max_tokens=2), Request([6], max_tokens=400), Request([7], max_tokens=2)]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            llm.generate(requests, stop_tokens=[], on_result=lambda *_: signal.raise_signal(signal.SIGINT))
    finally:
        signal.signal(signal.SIGINT, before)
    assert [each and len(each.tokens) for each in caught.value.results] == [2, None, 2]
    assert list(map(bits, generate(llm))) == alone
    assert llm.stats().most_streams == len(PROMPTS), "the unfinished request is still running"


def test_invalid_logits_spare_the_rest_of_the_batch(llm, tmp_path):
    checkpoint = Checkpoint("qwen3")
    embeddings = checkpoint.tensors["model.embed_tokens.weight"].values
    embeddings[200] = np.nan
    damaged = LLM(
        checkpoint.change("model.", {"embed_tokens.weight": Stored.of("BF16", embeddings)}).save(tmp_path)
    )
    with pytest.raises(samebits.InvalidLogits, match="prompt 0: the logits at position 1 hold NaN") as caught:
        damaged.generate([[5, 200], [5, 6]], 3)
    failed, spared = caught.value.results
    assert (failed, bits(spared)) == (None, bits(llm.generate([5, 6], 3)[0]))
    with pytest.raises(samebits.InvalidLogits, match="sequence 1: the logits at position 2") as caught:
        damaged.score([[5, 6], [5, 6, 200, 7]])
    assert caught.value.results == [llm.score([5, 6]), None]


def assert_scoring_gives_generations_bits(folder, device):
    llm = LLM(folder, device=device, quant="fp8")
    results = generate(llm, experts=True)
    assert list(map(bits, llm.score(results, experts=True, hash_logits=True))) == list(map(bits, results))
    sequences, starts = [each.prompt_tokens + each.tokens for each in results], map(len, PROMPTS)
    scores = llm.score(sequences, start=starts, experts=True, hash_logits=True, **SAMPLING)
    assert list(map(bits, scores)) == list(map(bits, results))
    return results


def test_scoring_gives_generations_bits(tmp_path):
    experts = np.array(assert_scoring_gives_generations_bits(qwen3_moe().save(tmp_path), "cpu")[0].experts)
    assert experts.shape == (3 + 10 - 1, 2, 2)
    assert set(experts.flat) == set(range(6))


def test_scoring_on_the_Gpu_gives_generations_bits_and_the_cpus(tmp_path):
    skip_without_gpu()
    folder = qwen3_moe().save(tmp_path)
    on_gpu, on_cpu = (assert_scoring_gives_generations_bits(folder, device) for device in ("cuda", "cpu"))
    assert list(map(bits, on_gpu)) == list(map(bits, on_cpu))


def test_scores_are_the_log_softmax_of_the_logits(llm):
    tokens = [5, 6, 7, 8, 100]
    score, rows = llm.score(tokens, temperature=2), logits_of(DENSE, tokens)[:-1].astype(float)
    for got, scaled in ((score.logprobs, rows), (score.sampled_logprobs, rows / 2)):
        np.testing.assert_allclose(
            got, scaled[range(4), tokens[1:]] - np.log(np.exp(scaled).sum(1)), atol=1e-5
        )
    assert llm.score(tokens, start=3).logprobs == score.logprobs[2:]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate([[1], [1] * 513]), "prompt 1: the prompt has 513 tokens, .* limit is 512"),
        (lambda llm: llm.generate([1, 256]), "token 256 at position 1 is outside"),
        (lambda llm: llm.generate([1, 2.0]), "2.0 at position 1 is not a token id"),
        (lambda llm: llm.generate(b"Hi"), "not bytes"),
        (lambda llm: llm.generate("Hi"), "no tokenizer.json"),
        (lambda llm: llm.generate([1], temperature=float("nan")), "temperature must be"),
        (lambda llm: llm.generate([1], top_p=0), "top_p must be above 0"),
        (lambda llm: llm.generate([1], seed=-1), "seed must be at least 0"),
        (lambda llm: llm.generate([1], seed=[1, 2]), "1 prompts, but 2 seeds"),
        (lambda llm: llm.generate([1], stop_tokens=[300]), "stop_tokens: token 300"),
        (lambda llm: llm.generate([1], experts=True), "has none"),
        (lambda llm: llm.score([1]), "nothing to score"),
        (lambda llm: llm.score([1, 2], start=0), "start must be at least 1"),
        (lambda _: LLM(DENSE, streams=513), "from 1 to 512"),
        (lambda _: LLM(DENSE, draft_tokens=2), "needs a draft"),
        (lambda _: LLM(DENSE, draft="./nowhere"), "the draft model: there is no folder"),
        (lambda _: LLM(DENSE, numerics=99), "numerics must be at most"),
        (lambda _: LLM(DENSE, revision="main"), "needs a hub id"),
        (lambda _: LLM(DENSE, fault="typo"), "fault must be one of"),
        (lambda _: LLM(DENSE, cache_tokens=64).generate([1], 100), "need 100 tokens in the cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(call, cause, llm):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        call(llm)
