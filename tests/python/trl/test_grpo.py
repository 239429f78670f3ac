"""Real steps of GRPO, in which the trainer has the rollouts' bits."""

import csv
import json
import math
import os
import runpy
import subprocess
import sys

import pytest
import torch
import transformers
from trl.chat_template_utils import qwen3_chat_template

import samebits
import samebits.transformers
from support.chat_models import save_chat_model
from support.conversations import ChatCheckpoint
from support.grpo import batches, logged, make_trainer
from support.manual import ROOT
from support.moe_checkpoints import qwen3_moe
from support.patched_models import llama, load_unpatched
from support.small_checkpoints import small_dense, small_hybrid

GAP = "logprob_gap"


def weights(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("make", "quant", "dtype"),
    [
        (llama, None, "float32"),
        (small_dense, "fp8", "float32"),
        (small_dense, None, "bfloat16"),
        (qwen3_moe, "fp8", "bfloat16"),
        (small_hybrid, None, "float32"),
    ],
)
def test_two_steps_have_no_gap(make, quant, dtype, device, saved, tmp_path):
    options = {"temperature": 0.7, "model_init_kwargs": {"dtype": dtype}, "learning_rate": 1e-2}
    trainer = make_trainer(saved(make), tmp_path, device, given={"quant": quant}, **options)
    trainer.eos_token_ids += range(1, 256, 4)  # So that even the first step's four answers differ in length.
    before = weights(trainer.model)
    trainer.train()
    assert logged(trainer, GAP) == [0, 0]
    assert [name for name, each in weights(trainer.model).items() if torch.equal(each, before[name])] == []
    assert trainer._rollouts.llm.info.fp8 == (quant == "fp8")
    assert len({len(answer) for batch in batches(trainer) for answer in batch}) > 1
    assert len(logged(trainer, "aux_loss")) == (2 if make is qwen3_moe else 0)


def test_rollouts_take_the_models_numerics_version(saved, tmp_path):
    model = load_unpatched(saved(llama))
    samebits.transformers.patch(model, trainable=True, numerics=1)
    trainer = make_trainer(model, tmp_path, beta=0.1)
    trainer.train()
    assert (trainer._rollouts.llm.numerics, logged(trainer, GAP)) == (1, [0, 0])
    assert logged(trainer, "kl")[0] == 0


def test_the_reward_rises(saved, tmp_path):
    options = {"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 2}
    trainer = make_trainer(saved(small_dense), tmp_path, max_steps=12, learning_rate=1e-2, **options)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert min(rewards[-3:]) > max(rewards[:2]) + 0.1
    assert logged(trainer, GAP) == [0] * 12


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "pad_to_multiple_of": 16},
        {"num_iterations": 2, "gradient_checkpointing": False},
        {"steps_per_generation": 2, "off_policy_mask_threshold": 0.5},
        {"mask_truncated_completions": True, "max_completion_length": 1},
        {"entropy_coef": 0.1, "top_entropy_quantile": 0.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_schedules_and_losses_have_no_gap(options, saved, tmp_path):
    trainer = make_trainer(saved(small_dense), tmp_path, **options)
    trainer.train()
    assert logged(trainer, GAP) == [0, 0]
    assert all(map(math.isfinite, logged(trainer, "grad_norm")))


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_the_reference_model_starts_with_no_divergence(quant, saved, tmp_path):
    options = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0}
    trainer = make_trainer(saved(small_dense), tmp_path, max_steps=3, given={"quant": quant}, **options)
    trainer.train()
    assert [kl > 0 for kl in logged(trainer, "kl")] == [False, True, False]


def test_stale_weights_show_as_the_largest_gap_since_the_last_log(saved, tmp_path, monkeypatch):
    def gaps(**options):
        trainer = make_trainer(saved(small_dense), tmp_path, **options)
        trainer._rollouts.llm.update_weights(trainer.model.state_dict())
        monkeypatch.setattr(trainer._rollouts.llm, "update_weights", lambda _: None)
        with pytest.warns(RuntimeWarning, match="at step 2, the trainer's log-probabilities differ"):
            trainer.train()
        return logged(trainer, GAP)

    first, second = gaps()
    assert first == 0 < second
    assert gaps(logging_steps=2) == [second]


def test_seeds_are_fresh_and_repeatable(saved, tmp_path):
    def answers(seed):
        options = {"learning_rate": 0, "seed": seed, "per_device_eval_batch_size": 2}
        trainer = make_trainer(saved(small_dense), tmp_path, prompts=["Why?"] * 4, **options)
        trainer.eos_token_ids = []
        trainer.train()
        assert trainer.evaluate()[f"eval_{GAP}"] == 0
        return [answer for batch in batches(trainer) for answer in batch]

    first = answers(1)
    assert answers(1) == first
    assert len({*first, *answers(2)}) == 2 * len(first) == 32


def test_a_resumed_run_goes_on_as_if_it_had_not_stopped(saved, tmp_path):
    options = {"max_steps": 3, "gradient_accumulation_steps": 2, "given": {"quant": "fp8"}}
    whole = make_trainer(saved(small_dense), tmp_path, save_strategy="steps", save_steps=1, **options)
    whole.train()
    resumed = make_trainer(saved(small_dense), tmp_path, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert batches(resumed) == batches(whole)[1:]
    assert logged(resumed, GAP) == [0, 0, 0]
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)

    # The engine loads what was saved, with the trainer's bits.
    tokens = [5, 6, 7, 8]
    expected = samebits.transformers.logprobs(whole.model, torch.tensor([tokens]))[0].tolist()
    assert (
        samebits.LLM(tmp_path / "checkpoint-3", device="cpu", quant="fp8").score(tokens).logprobs == expected
    )


def test_the_cache_is_given_back_while_the_trainer_runs(device, saved, tmp_path):
    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            held.append(trainer._rollouts.llm.stats().cache_bytes)

    held = []
    trainer = make_trainer(saved(small_dense), tmp_path, device, given={"callbacks": [Watch()]})
    trainer.train()
    assert held == [0, 0]


def test_a_model_needs_no_checkpoint_and_answers_end_with_its_context(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=256, max_position_embeddings=8, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.resize_token_embeddings(260, mean_resizing=False)
    trainer = make_trainer(model, tmp_path, prompts=["Why?", "Why so"])
    trainer.eos_token_ids = []
    trainer.train()
    assert logged(trainer, GAP) == [0, 0]
    assert {len(answer) for batch in batches(trainer) for answer in batch} == {4, 2}


def test_turns_after_tool_calls_have_no_gap(tmp_path):
    def ping() -> str:
        """Answers."""
        return "pong"

    call = '\n{"name": "ping", "arguments": {}}\n'
    folder = save_chat_model(tmp_path / "model", says=["<tool_call>", call, "</tool_call>"])
    chat = transformers.PreTrainedTokenizerFast.from_pretrained(folder, eos_token="<|im_end|>")
    chat.chat_template = qwen3_chat_template
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "max_completion_length": 100}
    options |= {"max_tool_calling_iterations": 1, "temperature": 4.0}
    options |= {
        "prompts": [[{"role": "user", "content": "Hi"}]],
        "given": {"processing_class": chat, "tools": [ping]},
    }
    trainer = make_trainer(folder, tmp_path, **options)
    trainer.eos_token_ids = [chat.eos_token_id]
    trainer.train()
    assert logged(trainer, GAP) == [0]
    assert all(chat.decode(answer).count("ping") == 2 for answer in batches(trainer)[0])


def test_processes_draw_apart_and_learn_together(saved, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    path = os.pathsep.join([str(ROOT / "tests/python"), *sys.path[1:]])
    subprocess.run(
        [*launch, "-m", "support.grpo", saved(small_dense), tmp_path],
        check=True,
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        timeout=600,
    )
    one, other = (json.loads((tmp_path / f"{process}.json").read_text()) for process in range(2))
    assert one["gaps"] == other["gaps"] == [0, 0]
    assert one["weights"] == other["weights"]
    assert all(a != b for a, b in zip(one["batches"][0], other["batches"][0], strict=True))


def test_the_example(tmp_path, monkeypatch):
    example = runpy.run_path(ROOT / "examples/grpo.py")
    answers = [[{"content": text}] for text in ("12", "5 + 7 = 12", "12 or 13", "")]
    assert example["reward"](answers, ["12"] * 4) == [1, 0.2, 0, 0]

    small = ["--steps=2", "--prompts=1", "--max-tokens=3", "--stock", f"--out={tmp_path}/steps.csv"]
    monkeypatch.setattr(
        sys, "argv", ["grpo.py", str(ChatCheckpoint(eos_token="<|im_end|>").save(tmp_path / "model")), *small]
    )
    assert example["main"]() == 0
    rows = list(csv.DictReader((tmp_path / "steps.csv").read_text().splitlines()))
    assert [float(row[GAP]) for row in rows] == [0, 0]
    assert all(0 < float(row["stock_gap"]) < 0.1 for row in rows)
