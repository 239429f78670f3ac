"""`verify` passes only what it exercised, and finds a planted fault."""

import json
from dataclasses import replace

import numpy as np
import pytest

import samebits
import samebits.cli
from samebits.audit.first_difference import Answer, Mismatch, first_difference
from support.checkpoints import MODELS, Checkpoint, Stored
from support.moe_checkpoints import exl3_qwen2_moe, ragged_moe
from support.running import command_json

LLAMA = MODELS / "llama"
SHORT = {"prompt_tokens": 4, "max_tokens": 2}


def named(modes, status):
    return [mode["name"] for mode in modes if mode["status"] == status]


@pytest.mark.parametrize("make", [lambda: Checkpoint("llama"), exl3_qwen2_moe], ids=["dense", "exl3_moe"])
def test_the_defaults_exercise_every_mode(make, device, tmp_path):
    result = command_json("verify", make().save(tmp_path), "--device", device)
    assert result["passed"]
    assert named(result["modes"], "not_exercised") == (["graphs", "gpu"] if device == "cpu" else [])
    assert len(named(result["modes"], "same")) == (11 if device == "cpu" else 12)
    ran = [mode for mode in result["modes"] if mode["prompts"]]
    assert len({(mode["tokens_sha256"], mode["logits_sha256"], mode["settings_sha256"]) for mode in ran}) == 1


def test_it_names_the_layer_of_a_planted_fault(device, tmp_path, capsys):
    arguments = ["verify", str(ragged_moe().save(tmp_path)), "--device", device, "--plant", "batch_rounding"]
    assert samebits.cli.main([*arguments, "--prompt-tokens", "4", "--max-tokens", "2"]) == 1
    # Solo, prompt 0 is one pass of four rows, which the fault rounds too. Its first step of one row is not.
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert verdict.startswith("FAILED")
    assert verdict.endswith("4 streams: layer 3, position 4 of prompt 0.")


def test_a_mode_that_had_nothing_to_do_is_no_pass(capsys):
    arguments = ["verify", str(LLAMA), "--device", "cpu", "--prompt-tokens", "3", "--max-tokens", "1"]
    assert samebits.cli.main(arguments) == 0
    rows = {line[:16].strip(): line for line in capsys.readouterr().out.splitlines()}
    for name in (
        "chunks of 5",
        "prefix reuse",
        "shuffled pages",
        "small cache",
        "n-gram drafts",
        "model drafts",
    ):
        assert "not exercised" in rows[name]
    assert " same " in rows["32 streams"]


def test_the_cpu_pass_finds_a_device_that_computes_otherwise(tmp_path):
    checkpoint = Checkpoint("llama")
    llm = samebits.LLM(checkpoint.save(tmp_path / "one"), device="cpu")
    norm = checkpoint.tensors["model.norm.weight"]
    checkpoint.tensors["model.norm.weight"] = Stored.of(norm.dtype, norm.values * 1.01)
    other = samebits.LLM(checkpoint.save(tmp_path / "other"), device="cpu")
    result = samebits.verify(llm, cpu_model=other, cpu_prompts=2, **SHORT)
    [mode] = [mode for mode in result.modes if mode.status == "differs"]
    assert not result
    assert (mode.name, mode.prompts, mode.difference) == ("cpu", 2, Mismatch(0, 3, "logits"))


def test_the_hashes_follow_the_seed_and_not_the_draft_model(capsys):
    def hashes(*more):
        arguments = [
            "verify",
            LLAMA,
            "--device",
            "cpu",
            "--prompt-tokens",
            "2",
            "--max-tokens",
            "3",
            "--json",
            *more,
        ]
        assert samebits.cli.main([*map(str, arguments)]) == 0
        [drafted] = [
            mode for mode in json.loads(capsys.readouterr().out)["modes"] if mode["name"] == "model drafts"
        ]
        return drafted["logits_sha256"], drafted["evidence"]

    own, foreign = hashes(), hashes("--draft-model", MODELS / "qwen3")
    assert own[0] == foreign[0] != hashes("--seed", "1")[0]
    assert own[1] != foreign[1]


@pytest.mark.parametrize("lost", ["masks", "top_logprobs", "score_prompt"])
def test_it_finds_a_setting_that_is_lost_in_one_mode(lost, monkeypatch):
    make = samebits._native.Request

    def request(prompt, **options):
        return make(
            prompt, **{key: each for key, each in options.items() if key != lost or not options["forced"]}
        )

    monkeypatch.setattr(samebits._native, "Request", request)
    result = samebits.verify(samebits.LLM(LLAMA, device="cpu"), **SHORT)
    [mode] = [mode for mode in result.modes if mode.status == "differs"]
    assert (mode.name, mode.difference.stage) == ("teacher-forced", "sampling")
    assert mode.difference.prompt >= 32
    assert mode.settings_sha256 != result.modes[0].settings_sha256


def test_the_earliest_stage_is_named():
    same = Answer(1, [5, 6], [b"p", b"q"], "", ["a", "b"], layer_hashes=[1, 2, 3, 4, 5, 6])

    def found(**changes):
        return first_difference([same, same], [same, replace(same, **changes)], layers=2)

    assert found(layer_hashes=[0, 0, 3, 4, 5, 6]) is None
    assert found(logprobs=[b"p", b"r"]) == Mismatch(1, 2, "sampling")
    assert found(prompt_logprobs=[b"p"]) == Mismatch(1, 0, "sampling")
    assert found(tokens=[5]) == Mismatch(1, 2, "sampling")
    assert (
        found(tokens=[7, 6], running_hashes=["a", "c"], layer_hashes=[1, 2, 3, 4, 9, 9]).stage == "sampling"
    )
    assert found(tokens=[5, 7], running_hashes=["a", "c"]) == Mismatch(1, 2, "logits")
    assert found(running_hashes=["a", "c"], layer_hashes=[1, 2, 3, 4, 5, 9]) == Mismatch(1, 2, "layer", 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt_tokens": 510}, "518 tokens, but the model's context limit is 512"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"cpu_prompts": 33}, "must be at most 32"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        samebits.verify(samebits.LLM(LLAMA, device="cpu"), **options)


def test_a_model_that_gives_nan_is_no_pass(tmp_path):
    checkpoint = Checkpoint("llama")
    checkpoint.tensors["model.norm.weight"] = Stored.of("F32", np.full(256, np.nan))
    with pytest.raises(samebits.InvalidArgument, match="NaN"):
        samebits.verify(samebits.LLM(checkpoint.save(tmp_path), device="cpu"))
