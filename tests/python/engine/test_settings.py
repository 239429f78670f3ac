"""Samples, penalties and the log-probabilities that are given on request, as `generate` offers them."""

import collections
import dataclasses
import hashlib
import json
import re

import numpy as np
import pytest

import samebits
from samebits.audit.fingerprint import fingerprint
from support.checkpoints import MODELS
from support.conversations import ChatCheckpoint
from support.running import logits_of

PROMPT = [5, 6, 7, 5, 9]


@pytest.fixture
def llm(device, saved):
    return samebits.LLM(saved(ChatCheckpoint), device=device)


def log_softmax(rows):
    rows = rows.astype("f8")
    return rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)


def test_each_sample_can_be_made_alone(llm):
    prompts, finished = [list(range(200)), samebits.Request("Hi", n=2)], {}
    samples = llm.generate(prompts, 6, n=3, temperature=1, seed=7, on_result=finished.__setitem__)
    seeds = [7, *(int(hashlib.sha256(f"7 {i}".encode()).hexdigest()[:13], 16) for i in (1, 2))]
    assert [each.settings.seed for each in samples] == seeds + seeds[:2]
    assert seeds == [samebits.sample_seed(7, i) for i in range(3)]
    assert [finished[index] for index in range(5)] == samples
    assert len({tuple(each.tokens) for each in samples}) == 5
    assert [each.reused_tokens for each in samples[:3]] == [0, 192, 192]
    for each in samples:
        [alone] = llm.generate(each.prompt_tokens, **dataclasses.asdict(each.settings))
        assert (alone.tokens, alone.logits_sha256) == (each.tokens, each.logits_sha256)


def test_only_equal_salts_share_a_prefix(llm):
    answers = [llm.generate(list(range(100)), 2, cache_salt=salt)[0] for salt in ("a", "b", None, "a")]
    assert [each.reused_tokens for each in answers] == [0, 0, 0, 64]
    assert len({each.logits_sha256 for each in answers}) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"min_p": 0.3},
        {"repetition_penalty": 1.5},
        {"presence_penalty": -2},
        {"frequency_penalty": 0.7},
        {"logit_bias": {"9": 3, 10: -100}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_has_its_stated_effect(setting, llm):
    request = samebits.Request(PROMPT, **setting)
    own, mate = llm.generate([request, PROMPT], 40, temperature=0.5, seed=1, stop_tokens=[])
    settings, rows = own.settings, logits_of(llm.folder, PROMPT + own.tokens[:-1])[len(PROMPT) - 1 :]
    np.testing.assert_allclose(own.logprobs, log_softmax(rows)[range(40), own.tokens], atol=1e-5)
    for position, row in enumerate(rows.astype("f8")):
        for token, bias in settings.logit_bias.items():
            row[token] += bias
        for token in {*PROMPT, *own.tokens[:position]}:
            row[token] *= settings.repetition_penalty ** (-1 if row[token] > 0 else 1)
        for token, count in collections.Counter(own.tokens[:position]).items():
            row[token] -= count * settings.frequency_penalty + settings.presence_penalty
        row /= settings.temperature
        row[np.exp(row - row.max()) < settings.min_p] = -np.inf
        assert own.sampled_logprobs[position] == pytest.approx(
            log_softmax(row)[own.tokens[position]], abs=1e-4
        )
    assert own.sampled_logprobs != mate.sampled_logprobs
    assert (
        llm.generate(PROMPT, 40, temperature=0.5, seed=1, stop_tokens=[], **setting)[0].tokens == own.tokens
    )
    assert llm.score(own).sampled_logprobs == own.sampled_logprobs


def test_top_and_prompt_logprobs(llm):
    [plain] = llm.generate(PROMPT, 4)
    [got] = llm.generate(PROMPT, 4, top_logprobs=3, prompt_logprobs=True)
    assert (plain.top_logprobs, plain.prompt_logprobs, plain.prompt_top_logprobs) == (None, None, None)
    assert (got.tokens, got.logits_sha256) == (plain.tokens, plain.logits_sha256)
    assert got.prompt_logprobs == llm.score(PROMPT).logprobs
    assert [next(iter(each.items())) for each in got.top_logprobs] == list(
        zip(got.tokens, got.logprobs, strict=True)
    )
    rows = log_softmax(logits_of(llm.folder, PROMPT + got.tokens[:-1]))
    for row, likeliest in zip(rows, got.prompt_top_logprobs + got.top_logprobs, strict=True):
        assert list(likeliest) == np.argsort(-row, stable=True)[:3].tolist()
        np.testing.assert_allclose(list(likeliest.values()), row[list(likeliest)], atol=1e-5)
    assert llm.generate([5], 1, prompt_logprobs=True)[0].prompt_logprobs == []


def test_a_special_token_can_be_shown(llm):
    end, pieces = llm.token_id("</s>"), []
    assert llm.generate(PROMPT, 2, logit_bias={end: 100})[0].text == ""
    [got] = llm.generate(
        PROMPT, 2, logit_bias={end: 100}, shown_tokens=[end], on_text=lambda _, t: pieces.append(t)
    )
    assert (got.text, pieces) == ("</s></s>", ["</s>"] * 2)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"n": 4097}, "n must be at most 4096"),
        ({"min_p": 1.5}, "min_p must be a number from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be a number from 0.01 to 100"),
        ({"presence_penalty": float("nan")}, "presence_penalty must be a number from -2 to 2"),
        ({"logit_bias": [1]}, "logit_bias must map token ids to numbers"),
        ({"logit_bias": {"the": 1}}, "a token id in logit_bias must be a whole number"),
        ({"logit_bias": {1: 1, "1": 2}}, "names token 1 twice"),
        ({"logit_bias": {270: 1}}, "token 270 is outside the vocabulary of 270"),
        ({"logit_bias": {1: 101}}, "logit_bias of token 1 must be a number from -100 to 100"),
        ({"stop": ""}, "a stop string must have 1 to 1000 characters"),
        ({"stop": [5]}, "a stop string must be text"),
        ({"stop": ["a"] * 65}, "past the limit of 64"),
        ({"top_logprobs": 21}, "top_logprobs must be at most 20"),
        ({"prompt_logprobs": 5}, "prompt_logprobs must be true or false"),
        ({"cache_salt": 5}, "cache_salt must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_is_refused_before_anything_runs(setting, cause, saved):
    llm = samebits.LLM(saved(ChatCheckpoint), device="cpu")
    with pytest.raises(samebits.InvalidArgument, match=f"^prompt 1: .*{re.escape(cause)}"):
        llm.generate([PROMPT, samebits.Request(PROMPT, **setting)])
    assert llm.stats().steps == 0


def test_stop_strings_need_a_tokenizer():
    with pytest.raises(samebits.InvalidArgument, match=r"no tokenizer\.json, which stop strings need"):
        samebits.LLM(MODELS / "llama", device="cpu").generate(PROMPT, stop="a")


def with_file(folder, name, content):
    ChatCheckpoint().save(folder)
    (folder / name).write_text(json.dumps(content))
    return samebits.LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        (
            {"temperature": 0.6, "top_k": 20, "min_p": None, "pad_token_id": 0},
            {"temperature": 0.6, "top_k": 20},
        ),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
    ],
)
def test_the_advice_of_generation_config(config, defaults, tmp_path):
    llm = with_file(tmp_path, "generation_config.json", config)
    assert llm.sampling_defaults == defaults
    assert llm.generate(PROMPT, 1)[0].settings.temperature == 0


def test_the_fingerprint_changes_only_with_what_can_change_an_answer(saved, tmp_path):
    folder = saved(ChatCheckpoint)
    usual = fingerprint(samebits.LLM(folder, device="cpu"))
    assert usual == fingerprint(samebits.LLM(folder, device="cpu", streams=2, chunk=3, draft="ngram"))
    assert usual == fingerprint(with_file(tmp_path / "moved", "generation_config.json", {"pad_token_id": 0}))
    tokenizer = json.loads((folder / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    others = [
        samebits.LLM(folder, device="cpu", quant="fp8"),
        with_file(tmp_path / "template", "tokenizer_config.json", {"chat_template": "a", "bos_token": "<s>"}),
        with_file(tmp_path / "normalizer", "tokenizer.json", tokenizer),
        with_file(tmp_path / "end", "generation_config.json", {"eos_token_id": 1}),
        with_file(tmp_path / "sampling", "generation_config.json", {"top_k": 1}),
    ]
    assert len({usual, *map(fingerprint, others)}) == 6
