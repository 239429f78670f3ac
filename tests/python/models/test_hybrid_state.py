"""Batches, drafts and recomputation leave a recurrent state exactly as plain decoding does."""

import re

import pytest

import samebits
from support.checkpoints import MODELS, Stored, uniform
from support.hybrid_checkpoints import HYBRIDS, qwen3_5, qwen3_5_moe, qwen4_exp, short_qwen4_exp
from support.running import command_json

PROMPTS = [[(position * 101 + length) % 256 for position in range(length)] for length in (60, 30, 1)]


def answers(llm, prompts, max_tokens, **settings):
    results = llm.generate(prompts, max_tokens, stop_tokens=[], **settings)
    return results, [(result.tokens, result.logits_sha256, result.blocks) for result in results]


def rough_copy(make):
    """It agrees with the model on some tokens."""
    checkpoint = make()
    for module in checkpoint.linears:
        weight = checkpoint.tensors[f"{module}.weight"].values
        noise = uniform(f"{module}.noise", *weight.shape) / 4
        checkpoint.tensors[f"{module}.weight"] = Stored.of("BF16", weight * (1 + noise))
    return checkpoint


@pytest.mark.parametrize("make", [qwen3_5, qwen3_5_moe, short_qwen4_exp])
def test_verify_exercises_every_mode(make, device, saved, tmp_path):
    draft = rough_copy(make).save(tmp_path)
    result = command_json("verify", saved(make), "--device", device, "--draft-model", draft)
    modes = {mode["name"]: mode for mode in result["modes"]}
    assert result["passed"]
    idle = [name for name, mode in modes.items() if mode["status"] == "not_exercised"]
    assert idle == (["graphs", "gpu"] if device == "cpu" else [])
    accepted, drafted = map(int, re.findall(r"\d+", modes["model drafts"]["evidence"]))
    assert 0 < accepted < drafted
    assert ("QSA blocks" in modes) == (make is short_qwen4_exp)


def test_verify_says_what_short_prompts_did_not_reach(saved):
    result = samebits.verify(
        samebits.LLM(saved(short_qwen4_exp), device="cpu"), prompt_tokens=1, max_tokens=1
    )
    idle = {mode.name: mode.evidence for mode in result.modes if mode.status == "not_exercised"}
    assert "n-gram drafts" in idle
    assert idle["QSA blocks"].startswith("no context went past the budget of 32 tokens")


@pytest.mark.parametrize("make", HYBRIDS)
def test_a_draft_model_that_is_often_wrong(make, device, saved, tmp_path):
    prompt, length, guesses, blocks = PROMPTS[1], 24, 3, make is qwen4_exp
    _, wanted = answers(samebits.LLM(saved(make), device="cpu"), prompt, length, blocks=blocks)
    draft = samebits.LLM(rough_copy(make).save(tmp_path), device=device)
    llm = samebits.LLM(saved(make), device=device, draft=draft, draft_tokens=guesses)
    [result], got = answers(llm, prompt, length, blocks=blocks)
    assert got == wanted
    assert 0 < result.accepted_tokens < result.drafted_tokens - guesses

    # Only acceptance shows the draft model's own state: it must guess as if it had never seen a wrong token.
    right = [logprob == 0 for logprob in draft.score(result).sampled_logprobs[:-1]] + [False]
    accepted, position = 0, 1
    while position < length:
        run = min(right[position:].index(False), guesses)
        accepted, position = accepted + run, position + run + 1
    assert result.accepted_tokens == accepted


def test_recurrent_and_plain_models_draft_for_each_other(device, saved):
    for model, draft in ((saved(qwen3_5_moe), MODELS / "llama"), (MODELS / "llama", saved(qwen4_exp))):
        _, wanted = answers(samebits.LLM(model, device="cpu"), PROMPTS[1:], 12, temperature=2, seed=0)
        llm = samebits.LLM(model, device=device, draft=draft, draft_tokens=2)
        results, got = answers(llm, PROMPTS[1:], 12, temperature=2, seed=0)
        assert got == wanted
        assert 0 < sum(r.accepted_tokens for r in results) < sum(r.drafted_tokens for r in results)


@pytest.mark.parametrize("make", [qwen3_5, qwen4_exp])
def test_recomputation_and_a_used_state_change_no_bit(make, device, saved):
    prompts = PROMPTS[1::-1]
    _, wanted = answers(samebits.LLM(saved(make), device="cpu", streams=1), prompts, 8)
    llm = samebits.LLM(saved(make), device=device, cache_tokens=128)
    assert answers(llm, prompts, 8)[1] == wanted
    assert llm.stats().preemptions > 0


def test_a_prefix_is_reused_by_default(saved):
    llm = samebits.LLM(saved(qwen3_5))
    assert llm.info.recurrent
    ([_], first), ([again], second) = (answers(llm, PROMPTS[0] + PROMPTS[1][:9], 1) for _ in range(2))
    assert (second, again.reused_tokens) == (first, 60)


def test_blocks_need_sparse_attention(saved):
    with pytest.raises(samebits.InvalidArgument, match="qwen3_5 model has no sparse attention"):
        samebits.LLM(saved(qwen3_5)).generate([1], blocks=True)


def test_verify_names_the_layer_of_a_fault_among_hyper_connections(device, saved):
    llm = samebits.LLM(saved(short_qwen4_exp), device=device, fault="batch_rounding")
    result = samebits.verify(llm, prompt_tokens=1, max_tokens=1)
    assert not result
    assert {(mode.difference.layer, mode.traced) for mode in result.modes if mode.difference} == {(1, True)}
