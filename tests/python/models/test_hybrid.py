"""Hybrid models are right, and their bits do not depend on how they are stored or cut."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest

import samebits
from support.checkpoints import Stored, read_tensors, vector_model
from support.exl3_checkpoints import SCHEME, dequantized
from support.hybrid_checkpoints import (
    BOUND,
    EOS,
    HYBRIDS,
    KEPT_COLUMNS,
    exl3_hybrid,
    expected_arrays,
    expected_path,
    qwen3_5,
    qwen3_5_moe,
    qwen4_exp,
    wrapped,
)
from support.moe_checkpoints import fused
from support.reference import relative_error, typical_error
from support.running import assert_same_bits, command_json, logits_of

TOKENS = [EOS if position == 20 else position * 101 % 256 for position in range(45)]  # Past the QSA budget.
every_model = pytest.mark.parametrize("make", HYBRIDS)


@pytest.fixture(scope="module")
def plain_logits(saved):
    return functools.cache(lambda make, quant=None: logits_of(saved(make), TOKENS, quant=quant))


def command_logits(folder, tokens, scratch, device, *options):
    out = scratch / "logits.safetensors"
    command_json("logits", folder, "--tokens", tokens, "--out", out, "--device", device, *options)
    return np.array(read_tensors(out)["logits"].array)


def assert_choices(folder, device, tokens, experts, blocks=None):
    llm = samebits.LLM(folder, device=device)
    score = llm.score([*tokens, 0], experts=True, blocks=blocks is not None)
    np.testing.assert_array_equal(np.sort(score.experts), np.sort(experts))
    if blocks is not None:
        assert score.blocks == [[ids[ids >= 0].tolist() for ids in layers] for layers in blocks]


@every_model
def test_logits_and_choices_are_those_of_transformers(make, device, saved, tmp_path):
    wanted = expected_arrays(make)
    logits = command_logits(saved(make), expected_path(make), tmp_path, device)
    assert relative_error(logits[:, KEPT_COLUMNS], wanted["logits"]) < BOUND
    if make is not qwen3_5:
        assert_choices(saved(make), device, wanted["input_ids"], wanted["experts"], wanted.get("blocks"))


def test_in_f16_version_2_is_as_near_to_transformers_as_version_1(device, tmp_path):
    checkpoint = qwen3_5()
    for name, tensor in checkpoint.tensors.items():
        checkpoint.tensors[name] = Stored.of("F16", tensor.values)
    folder, wanted = checkpoint.save(tmp_path), expected_arrays(qwen3_5)

    def error(numerics):
        logits = logits_of(folder, wanted["input_ids"].tolist(), device=device, numerics=numerics)
        return relative_error(logits[:, KEPT_COLUMNS], wanted["logits"])

    assert error(2) < 1.05 * error(1) < BOUND / 4


def test_the_further_qwen4_exp_is_that_of_transformers(device, tmp_path):
    folder = vector_model("qwen4_exp")
    path = folder / "expected.safetensors"
    wanted = {name: tensor.array for name, tensor in read_tensors(path).items()}
    logits = command_logits(folder, path, tmp_path, device)
    assert relative_error(logits, wanted["logits"]) < BOUND
    assert_same_bits(command_logits(folder, path, tmp_path, "cpu", "--chunk", 33), logits)
    experts = np.stack([wanted[f"layers.{layer}.expert_ids"] for layer in range(2)], 1)
    assert_choices(folder, device, wanted["input_ids"], experts, wanted["layers.1.qsa_blocks"][:, None])


@every_model
def test_chunks_and_devices_change_no_bit(make, device, saved, plain_logits):
    for chunk in (1, 7) if device == "cpu" else (1, 2, 7, 33, 512):
        assert_same_bits(logits_of(saved(make), TOKENS, chunk, device), plain_logits(make))


@every_model
def test_the_published_layout_changes_no_bit(make, device, plain_logits, tmp_path):
    checkpoint = wrapped(make() if make is qwen3_5 else fused(make()))
    checkpoint.save(tmp_path, shards=3, misalign=1)
    assert_same_bits(logits_of(tmp_path, TOKENS, device=device, copy_weights=False), plain_logits(make))


def test_other_spellings_of_the_config(plain_logits, tmp_path):
    checkpoint = qwen4_exp()
    del checkpoint.config["layer_types"]
    checkpoint.config |= {"full_attention_interval": 2, "eos_token_id": [EOS, 7], "attention_bias": False}
    assert_same_bits(logits_of(checkpoint.save(tmp_path), TOKENS), plain_logits(qwen4_exp))


@every_model
def test_quantizing_on_load_equals_a_stored_fp8_checkpoint(make, device, saved, plain_logits, tmp_path):
    on_cpu = plain_logits(make, "fp8")
    assert 0.01 < typical_error(on_cpu, plain_logits(make)) < 0.25  # E4m3 has 4 bits fewer than bf16.
    assert_same_bits(logits_of(wrapped(make().quantize()).save(tmp_path), TOKENS, 7, device), on_cpu)
    if device != "cpu":
        assert_same_bits(logits_of(saved(make), TOKENS, 1, device, quant="fp8"), on_cpu)


@every_model
def test_exl3_is_close_to_the_dequantized_model(make, device, tmp_path):
    checkpoint = exl3_hybrid(make())
    unquantized = dequantized(checkpoint)
    for module in (*unquantized.linears, "lm_head"):
        unquantized.change(
            module, {".weight": Stored.of("F16", unquantized.tensors[f"{module}.weight"].values)}
        )
    unquantized.config["quantization_config"] = SCHEME  # Under which matrices may be f16 in a bf16 model.
    plain = logits_of(unquantized.save(tmp_path / "plain"), TOKENS)
    folder = wrapped(checkpoint).save(tmp_path / "exl3", misalign=1)
    logits = logits_of(folder, TOKENS)
    assert typical_error(logits, plain) < BOUND
    for chunk in (7,) if device == "cpu" else (1, 7, 512):
        assert_same_bits(logits_of(folder, TOKENS, chunk, device), logits)


def test_a_wrapped_model_takes_text_and_stops_at_its_text_models_token(tmp_path):
    checkpoint = wrapped(qwen3_5())
    [free] = samebits.LLM(checkpoint.save(tmp_path / "free")).generate(
        "Hi", 6, temperature=2, seed=0, stop_tokens=[]
    )
    checkpoint.config["text_config"]["eos_token_id"] = free.tokens[3]
    llm = samebits.LLM(checkpoint.save(tmp_path / "stopping"))
    [stopped] = llm.generate("Hi", 6, temperature=2, seed=0)
    assert (stopped.tokens, stopped.finish) == (free.tokens[:4], "stop_token")
    assert free.text.startswith(stopped.text.rstrip("\ufffd"))


def test_a_receipt_covers_the_text_config_but_not_who_saved_it(tmp_path):
    llm = samebits.LLM(wrapped(qwen3_5_moe()).save(tmp_path))
    receipt = samebits.Receipt.of(llm, llm.generate([5, 6], 3))

    def replay_with(**changes):
        config = llm.config | {"text_config": llm.config["text_config"] | changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return samebits.replay(receipt, tmp_path, device="cpu")

    assert replay_with(transformers_version="9.0", _name_or_path="elsewhere")
    with pytest.raises(samebits.InvalidArgument, match=r"another config\.json"):
        replay_with(rms_norm_eps=1e-5)


def test_the_hub_is_asked_for_weights_only_if_the_text_config_is_supported(tmp_path, hub):
    checkpoint = wrapped(qwen3_5())
    checkpoint.config["text_config"]["hidden_act"] = "gelu"
    hub.branches["main"] = checkpoint.save(tmp_path / "hub")
    with pytest.raises(samebits.InvalidArgument, match="hidden_act"):
        samebits.LLM("some/model")
    assert "model.safetensors" not in hub.fetched
    hub.branches["fixed"] = wrapped(qwen3_5()).save(tmp_path / "fixed")
    assert samebits.LLM("some/model", revision="fixed").info.architecture == "qwen3_5"


@pytest.mark.parametrize("make", [qwen3_5, qwen4_exp])
@pytest.mark.parametrize(("form", "quant"), [("tensors", None), ("folder", "fp8")])
def test_an_update_gives_the_bits_of_a_fresh_load(make, form, quant, device, tmp_path):
    checkpoint = wrapped(make())
    llm = samebits.LLM(checkpoint.save(tmp_path / "old"), device=device, quant=quant)
    trained = {
        name: Stored.of(tensor.dtype, tensor.values * 0.9)
        for name, tensor in checkpoint.tensors.items()
        if ".ple_embedding." not in name and not re.search(r"visual\.|mtp\.", name)
    }
    new = checkpoint.change("", trained).save(tmp_path / "new")

    def answer(model):
        return model.generate(TOKENS[:37], 3, stop_tokens=[])[0].logits_sha256

    before = answer(llm)
    llm.update_weights(new if form == "folder" else {n: t.values.astype("f4") for n, t in trained.items()})
    assert before != answer(llm) == answer(samebits.LLM(new, device="cpu", quant=quant))


def resident_bytes():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_the_ngram_table_stays_out_of_resident_memory(device, saved, tmp_path):
    checkpoint = qwen4_exp(ngram_vocab_size_base=4_000_000, blank_table=True)
    table_bytes = sum(tensor.array.nbytes for name, tensor in checkpoint.tensors.items() if ".shard_" in name)
    assert table_bytes > 2e9
    checkpoint.save(tmp_path)
    samebits.LLM(saved(qwen4_exp), device=device).generate([5, 6], 2)  # So that a GPU has started up.
    before, samples = resident_bytes(), []
    llm = samebits.LLM(tmp_path, device=device, on_progress=lambda *_: samples.append(resident_bytes()))
    llm.generate([5, 6], 2)
    assert max(resident_bytes(), *samples) - before < table_bytes / 8
