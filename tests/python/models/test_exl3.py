"""EXL3 folders give the logits of their dequantized weights, however they are stored."""

import json

import numpy as np
import pytest

from support.checkpoints import DATA, Stored, read_tensors, zeros
from support.exl3_checkpoints import (
    MARKERS,
    converted_qwen3,
    decode,
    dequantize,
    dequantized,
    marker,
    seeded_llama,
    seeded_qwen2,
    seeded_qwen3,
)
from support.reference import reference_logits, relative_error
from support.running import assert_load_refused, assert_same_bits, command_json, logits_of, skip_without_gpu

TOKENS = [position * 101 % 256 for position in range(40)]
K, UP = "model.layers.0.self_attn.k_proj", "model.layers.1.mlp.up_proj"
every_model = pytest.mark.parametrize("make", [seeded_llama, seeded_qwen2, seeded_qwen3, converted_qwen3])


def error_of(checkpoint, folder):
    logits = logits_of(checkpoint.save(folder), TOKENS)
    return relative_error(logits, reference_logits(dequantized(checkpoint), TOKENS))


def assert_same_model(one, other, folder):
    assert_same_bits(
        logits_of(one.save(folder / "one"), TOKENS), logits_of(other.save(folder / "other"), TOKENS)
    )


def test_the_reference_decodes_as_exllamav3():
    recorded = read_tensors(DATA / "exl3" / "reconstruct.safetensors")
    for codebook in ("3inst", "mcg", "mul1"):
        assert (decode(recorded["b5.trellis"].array, codebook) == recorded[f"b5.{codebook}.q"].values).all()


@every_model
@pytest.mark.parametrize(("dtype", "bound"), [("BF16", 0.015), ("F16", 0.003)])
def test_logits_are_close_to_the_dequantized_model(make, dtype, bound, tmp_path):
    checkpoint = make()
    embedding = "model.embed_tokens.weight"
    checkpoint.tensors[embedding] = Stored.of(dtype, checkpoint.tensors[embedding].values)
    assert error_of(checkpoint, tmp_path) < bound


@every_model
def test_chunks_change_no_bit(make, tmp_path):
    whole = logits_of(make().save(tmp_path), TOKENS)
    for chunk in (1, 7):
        assert_same_bits(logits_of(tmp_path, TOKENS, chunk), whole)


@pytest.mark.parametrize(("misalign", "shards"), [(1, 1), (2, 1), (3, 3)])
@pytest.mark.parametrize("copy_weights", [False, True])
def test_files_need_no_alignment(misalign, shards, copy_weights, tmp_path):
    folder = seeded_llama().save(tmp_path / "misaligned", shards, misalign)
    aligned = logits_of(seeded_llama().save(tmp_path / "aligned"), TOKENS)
    assert_same_bits(logits_of(folder, TOKENS, copy_weights=copy_weights), aligned)


def partly_plain(dtype="F16", keep_padding=True):
    checkpoint = seeded_llama()
    for module in (K, UP, UP.replace("up", "gate"), "model.layers.1.self_attn.q_proj", "lm_head"):
        dequantize(checkpoint, module, dtype, keep_padding)
    return checkpoint


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
@pytest.mark.parametrize("keep_padding", [False, True])
def test_any_module_may_be_plain(dtype, keep_padding, tmp_path):
    logits = logits_of(partly_plain(dtype, keep_padding).save(tmp_path), TOKENS)
    assert relative_error(logits, reference_logits(dequantized(seeded_llama()), TOKENS)) < 0.015
    assert_same_bits(logits_of(tmp_path, TOKENS, copy_weights=False), logits)


def test_tied_embeddings_serve_where_there_is_no_head(tmp_path):
    checkpoint = seeded_llama()
    plain = dequantized(checkpoint)
    plain.config["tie_word_embeddings"] = True
    checkpoint.tensors = {n: t for n, t in checkpoint.tensors.items() if not n.startswith("lm_head")}
    assert (
        relative_error(logits_of(checkpoint.save(tmp_path), TOKENS), reference_logits(plain, TOKENS)) < 0.015
    )


@pytest.mark.parametrize("signs", [f"{UP}.su", f"{UP}.sv"])
def test_packed_signs_stand_in_for_scales(signs, tmp_path):
    packed, unpacked = seeded_qwen3(), seeded_qwen3()
    negative = packed.tensors.pop(f"{signs}h").values < 0
    packed.tensors[signs] = Stored("I16", np.packbits(negative, bitorder="little").view("<i2"))
    unpacked.tensors[f"{signs}h"] = Stored.of("F16", np.where(negative, -1, 1))
    assert_same_model(packed, unpacked, tmp_path)


def test_what_has_no_effect(tmp_path):
    checkpoint = seeded_llama()
    checkpoint.tensors[f"{UP}.scale"] = Stored.of("F32", 3)
    checkpoint.tensors[f"{UP}.su"] = Stored.of("I16", [-1] * 16)
    checkpoint.tensors[f"{UP}.bias"] = Stored.of(
        "F32", checkpoint.tensors[f"{UP}.bias"].values * (1 + 2**-13)
    )
    checkpoint.config["quantization_config"] |= {"codebook": "mcg", "bits": 2, "calibration": {"rows": 1}}
    checkpoint.config["quantization_config"]["original_quantization_config"] = {"quant_method": "fp8"}
    assert_same_model(checkpoint, seeded_llama(), tmp_path)


def test_the_commands(tmp_path):
    folder = seeded_llama().save(tmp_path / "model", misalign=1)
    run = command_json("run", folder, "--prompt", "Hi", "--max-tokens", 4, "--device", "cpu")
    assert (run["weights"], run["variants"]["exl3_linear"]) == ("exl3", ["twin"])

    tokens, out = tmp_path / "tokens.json", tmp_path / "logits.safetensors"
    tokens.write_text(json.dumps(run["prompt_tokens"] + run["tokens"][:-1]))
    command_json("logits", folder, "--tokens", tokens, "--out", out, "--device", "cpu")
    logits = read_tensors(out)["logits"].array
    assert logits.shape[1] == 300
    assert logits[-4:].argmax(1).tolist() == run["tokens"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mul1": marker(7)}, "mul1 holds 0x7, but must hold 0x83dcd12d"),
        ({"mul1": None, "mcg": marker(MARKERS["mul1"])}, "mcg holds 0x83dcd12d, but must hold 0xcbac1fed"),
        ({"mcg": marker(MARKERS["mcg"])}, "mcg and lm_head.mul1 name two codebooks"),
        ({"mul1": zeros("F32")}, "mul1 is f32, but must be i32"),
        ({"mul1": zeros("I32", 0)}, "mul1 has shape [0]"),
        (
            {"trellis": zeros("I16", 16, 24, 144)},
            "trellis has shape [16, 24, 144], but must have three sizes",
        ),
        ({"trellis": zeros("I16", 16, 24, 72)}, "trellis has shape [16, 24, 72], but must"),
        ({"trellis": zeros("I16", 16, 24, 40), "mul1": None}, "trellis has shape [16, 24, 40], but must"),
        ({"trellis": zeros("I16", 384, 64)}, "trellis has shape [384, 64], but must"),
        (
            {"trellis": zeros("I16", 24, 16, 64)},
            "trellis has shape [24, 16, 64], but config.json implies [16, 24,",
        ),
        ({"trellis": zeros("F16", 16, 24, 64)}, "trellis is f16, but must be i16"),
        ({"suh": zeros("F16", 201)}, "suh has shape [201], but config.json implies [256]"),
        ({"svh": zeros("BF16", 384)}, "svh is bf16, but must be f16"),
        ({"svh": None}, "svh"),
        ({"svh": None, "sv": zeros("I16", 16)}, "sv has shape [16], but config.json implies [24]"),
        ({"trellis": None}, "mul1"),
        ({"weight": zeros("BF16", 300, 201)}, "weight"),
        ({"bias": zeros("F16", 384)}, "bias"),
        (
            {"trellis": None, "slice.0.trellis": zeros("I16", 16, 8, 64)},
            "slice.0.trellis is a piece of a sliced",
        ),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(changes, cause, tmp_path):
    assert_load_refused(seeded_llama().change("lm_head.", changes).save(tmp_path), f"lm_head.{cause}")


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (None, "lm_head.trellis is EXL3, but config.json's quant_method is not exl3"),
        ({"quant_method": "exl3", "codebook": "sqg_fp16"}, '"sqg_fp16" is not supported'),
        ({"quant_method": "exl3", "group_size": 32}, '"quantization_config.group_size" = 32'),
    ],
)
def test_a_wrong_config_is_refused(scheme, cause, tmp_path):
    checkpoint = seeded_llama()
    checkpoint.config["quantization_config"] = scheme
    assert_load_refused(checkpoint.save(tmp_path), cause)


def test_quantizing_on_load_takes_only_the_plain_matrices(tmp_path):
    whole, part = seeded_llama().save(tmp_path / "whole"), partly_plain().save(tmp_path / "part")
    assert_same_bits(logits_of(whole, TOKENS, quant="fp8"), logits_of(whole, TOKENS))
    assert 0 < relative_error(logits_of(part, TOKENS, quant="fp8"), logits_of(part, TOKENS)) < 0.2


@pytest.mark.parametrize("make", [seeded_llama, seeded_qwen2, seeded_qwen3, partly_plain])
def test_the_gpu_gives_the_cpus_bits(make, tmp_path):
    skip_without_gpu()
    on_cpu = logits_of(make().save(tmp_path, misalign=1), TOKENS)
    for chunk in (1, 7, len(TOKENS)):
        assert_same_bits(logits_of(tmp_path, TOKENS, chunk, device="cuda"), on_cpu)
