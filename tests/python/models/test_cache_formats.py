"""A quantized cache changes the bits, keeps the promise, and is named wherever bits are."""

import json

import pytest

import samebits
from samebits.audit.fingerprint import fingerprint
from support.checkpoints import MODELS, expected, f16_qwen3, read_tensors, vector_model
from support.hybrid_checkpoints import qwen4_exp
from support.latent_checkpoints import deepseek_v3
from support.reference import relative_error
from support.running import assert_refused, assert_same_bits, command_json, logits_of


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_fp8_heads_cost_little(name, device):
    tokens, wanted = expected(name)
    logits = logits_of(MODELS / name, tokens, device=device, cache="fp8")
    assert relative_error(logits_of(MODELS / name, tokens), wanted) < relative_error(logits, wanted) < 0.1
    assert_same_bits(logits_of(MODELS / name, tokens, 7, cache="fp8"), logits)


@pytest.mark.parametrize(("cache", "error"), [("fp8", 0.024), ("nvfp4", 0.095)])
def test_latents_lose_what_they_do_in_the_vectors_own_decoder(cache, error, device):
    wanted = read_tensors(vector_model("deepseek_v3") / "expected.safetensors")
    logits = logits_of(
        vector_model("deepseek_v3"), wanted["input_ids"].array.tolist(), device=device, cache=cache
    )
    assert relative_error(logits, wanted["logits"].array) == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize("make", [f16_qwen3, qwen4_exp])
def test_verify_passes_on_dense_and_sparse_attention(make, device, saved):
    result = command_json("verify", saved(make), "--device", device, "--cache", "fp8")
    assert (result["passed"], result["cache"]) == (True, "fp8")


@pytest.mark.parametrize(
    ("make", "cache", "share"),
    [(f16_qwen3, "fp8", 136 / 256), (deepseek_v3, "fp8", 656 / 1152), (deepseek_v3, "nvfp4", 432 / 1152)],
)
def test_a_token_takes_fewer_bytes(make, cache, share, saved):
    def bytes_of_a_page(cache):
        sizes = (
            samebits.LLM(saved(make), device="cpu", cache=cache, cache_tokens=count) for count in (4096, 8192)
        )
        small, large = (llm.stats().cache_bytes for llm in sizes)
        return large - small

    assert bytes_of_a_page(cache) / bytes_of_a_page(None) == pytest.approx(share, rel=0.01)


def test_a_receipt_names_the_format_and_replays_only_in_it(device, saved, tmp_path, capsys):
    path, folder = tmp_path / "receipt.json", saved(deepseek_v3)
    command_json("run", folder, "--prompt", "Hi", "--device", device, "--cache", "nvfp4", "--receipt", path)
    fields = json.loads(path.read_text())
    assert fields["cache"] == "nvfp4"
    assert command_json("replay", path, "--device", "cpu")["confirmed"]
    assert_refused(capsys, ["replay", path, "--cache", "fp8"], "has cache nvfp4, but the model has cache fp8")

    del fields["cache"]
    path.write_text(json.dumps(fields))
    assert not samebits.replay(samebits.Receipt.load(path), samebits.LLM(folder))


def test_a_batch_is_not_resumed_in_another_format(saved, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("Hi\n")
    line = [
        "run",
        saved(deepseek_v3),
        "--prompts",
        prompts,
        "--max-tokens",
        2,
        "--out",
        tmp_path / "out.jsonl",
    ]
    command_json(*line, "--cache", "fp8")
    assert_refused(capsys, line, "has another model")


def test_each_format_has_its_own_fingerprint(saved):
    formats = (None, "fp8", "nvfp4")
    assert len({fingerprint(samebits.LLM(saved(deepseek_v3), cache=cache)) for cache in formats}) == len(
        formats
    )


@pytest.mark.parametrize(
    ("cache", "cause"), [("nvfp4", "is for latent attention"), ("int4", "cache must be")]
)
def test_another_format_is_refused(cache, cause):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        samebits.LLM(MODELS / "llama", cache=cache)
