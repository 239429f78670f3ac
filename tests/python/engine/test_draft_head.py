"""A draft head changes no output, so these use models whose head must be right. C++ tests hold its logits."""

import numpy as np
import pytest

import samebits
from support.checkpoints import MODELS, Checkpoint, Stored, vector_model
from support.latent_checkpoints import HIDDEN, deepseek_v32, glm_moe_dsa
from support.native_requests import engine_for
from support.running import assert_refused, command_json

PROMPTS = [[position * 37 % 150 for position in range(length)] for length in (1, 9, 70, 71, 130)]


def with_a_true_head():
    """Its layers add nothing, so a token decides the next one. The head reads only the token."""
    checkpoint = deepseek_v32()
    tensors, head = checkpoint.tensors, "model.layers.2."
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] = Stored.of("BF16", 0 * tensor.values)
    tensors[head + "eh_proj.weight"] = Stored.of("BF16", np.eye(HIDDEN, 2 * HIDDEN))
    tensors[head + "enorm.weight"] = Stored.of("BF16", np.ones(HIDDEN))
    tensors[head + "shared_head.norm.weight"] = tensors["model.norm.weight"]
    return checkpoint


def outcomes(generations):
    return [(each.tokens, each.logprobs, each.logits_sha256) for each in generations]


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": range(len(PROMPTS))}])
def test_a_true_head_is_accepted_greedy_or_sampled(sampling, graphs, device, saved):
    folder, settings = saved(with_a_true_head), {"max_tokens": 42, "stop_tokens": []} | sampling
    llm = samebits.LLM(folder, device=device, draft="mtp", draft_tokens=3, graphs=graphs)
    got = llm.generate(PROMPTS, **settings)
    assert outcomes(got) == outcomes(samebits.LLM(folder, device=device).generate(PROMPTS, **settings))
    assert sum(each.accepted_tokens for each in got) >= 0.95 * 30 * len(PROMPTS)
    assert llm.stats().steps < 42 / 2


@pytest.mark.parametrize("name", ["qwen3_5_mtp", "qwen4_exp_mtp", "glm_moe_dsa"])
def test_a_head_that_is_mostly_wrong_changes_nothing(name, device):
    options = {"device": device, "chunk": 48, "streams": 3, "graphs": True}
    settings = {"max_tokens": 20, "temperature": 3, "seed": 5, "repetition_penalty": 1.2, "stop_tokens": []}
    got = samebits.LLM(vector_model(name), draft="mtp", draft_tokens=3, **options).generate(
        PROMPTS, **settings
    )
    assert outcomes(got) == outcomes(
        samebits.LLM(vector_model(name), **options).generate(PROMPTS, **settings)
    )
    assert 0 < sum(each.accepted_tokens for each in got) < sum(each.drafted_tokens for each in got)


def test_where_guesses_cannot_pay_none_is_made_and_steps_are_queued_early(device, saved):
    """A tiny model's step is shorter than the wait for the host."""
    llm = samebits.LLM(saved(with_a_true_head), device=device, draft="mtp")
    engine = engine_for(llm._model, draft_head=True, draft_tokens=3, adapt_drafts=True, graphs=True)
    [got] = engine.complete([samebits._native.Request(prompt=PROMPTS[1], max_tokens=9)])
    assert got.tokens == llm.generate(PROMPTS[1], 9, stop_tokens=[])[0].tokens
    assert (got.drafted_tokens, engine.stats().early_steps) == (0, 8)


def test_an_update_reaches_the_head(saved, tmp_path):
    broken = with_a_true_head().change(
        "model.layers.2.eh_proj", {".weight": Stored.of("BF16", -np.eye(HIDDEN, 2 * HIDDEN))}
    )
    llm = samebits.LLM(broken.save(tmp_path), draft="mtp", draft_tokens=2)
    before = llm.generate(PROMPTS[1], 20, stop_tokens=[])[0].accepted_tokens
    llm.update_weights(saved(with_a_true_head))
    assert (before, llm.generate(PROMPTS[1], 20, stop_tokens=[])[0].accepted_tokens) == (0, 12)


def test_its_receipt_replays_without_it(device, saved, tmp_path):
    path, drafts = tmp_path / "receipt.json", ["--draft", "mtp", "--draft-tokens", 2]
    run = command_json(
        "run", saved(glm_moe_dsa), "--prompt", "Hi", "--device", device, *drafts, "--receipt", path
    )
    assert run["drafted_tokens"] > 0
    assert command_json("replay", path, "--device", "cpu")["confirmed"]


def test_a_checkpoint_without_one_is_refused(capsys, tmp_path):
    folder = Checkpoint(MODELS / "llama").save(tmp_path)
    assert_refused(
        capsys, ["run", folder, "--prompt", "Hi", "--draft", "mtp"], "the checkpoint has no draft head"
    )
