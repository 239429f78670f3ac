"""Mixture-of-experts models are right, and their bits do not depend on how they are stored or run."""

import json

import numpy as np
import pytest

import samebits
from support.checkpoints import Checkpoint, Stored, expected, read_tensors, vector_model
from support.exl3_checkpoints import dequantize, dequantized
from support.moe_checkpoints import (
    exl3_per_rank,
    exl3_qwen2_moe,
    exl3_ragged_moe,
    fused,
    qwen2_moe,
    qwen3_moe,
    ragged_moe,
)
from support.reference import reference_logits, relative_error
from support.running import assert_same_bits, command_json, logits_of, skip_without_gpu

TOKENS = [position * 101 % 256 for position in range(72)]
PLAIN = [qwen3_moe, ragged_moe, qwen2_moe]
EXL3 = [exl3_ragged_moe, exl3_qwen2_moe, exl3_per_rank]
RECORDED = {"qwen3_moe": 0.03, "qwen3_moe_fp8": 0.08, "qwen3-moe-exl3": 0.03}
every_model = pytest.mark.parametrize(
    ("make", "quant"), [(make, None) for make in PLAIN + EXL3] + [(make, "fp8") for make in PLAIN]
)


def error_of(folder, plain, least_margin=0.05):
    """Leaves out the rows where rounding could choose another expert."""
    margins = []
    wanted = reference_logits(plain, TOKENS, margins)
    clear = np.min(margins, 0) > least_margin
    assert clear.sum() >= len(TOKENS) / 4
    return relative_error(logits_of(folder, TOKENS)[clear], wanted[clear])


def command_logits(folder, scratch, *options):
    out = scratch / "logits.safetensors"
    command_json("logits", folder, "--tokens", folder / "expected.safetensors", "--out", out, *options)
    return np.array(read_tensors(out)["logits"].array)


@pytest.mark.parametrize(("name", "bound"), RECORDED.items())
def test_logits_are_close_to_transformers(name, bound, tmp_path):
    folder = vector_model(name)
    assert relative_error(command_logits(folder, tmp_path, "--device", "cpu"), expected(folder)[1]) < bound


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_command_gives_the_same_bits_for_any_chunk_and_device(name, device, tmp_path):
    if device == "cuda":
        skip_without_gpu()
    folder = vector_model(name)
    whole = command_logits(folder, tmp_path, "--device", "cpu")
    for chunk in (1, 7, 33, 1024):
        assert_same_bits(command_logits(folder, tmp_path, "--device", device, "--chunk", chunk), whole)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_moe_fp8"])
def test_the_reference_is_transformers(name):
    tokens, logits = expected(vector_model(name))
    assert relative_error(reference_logits(Checkpoint(vector_model(name)), tokens), logits) < 1e-4


@pytest.mark.parametrize(("make", "bound"), [(qwen3_moe, 0.015), (ragged_moe, 0.003), (qwen2_moe, 0.015)])
def test_logits_are_close_to_the_reference(make, bound, tmp_path):
    assert error_of(make().save(tmp_path), make()) < bound


@pytest.mark.parametrize("make", PLAIN)
def test_fp8_experts_are_close_to_the_reference(make, tmp_path):
    checkpoint = make()
    checkpoint.quantize(modules=[module for module in checkpoint.linears if "expert" in module])
    assert error_of(checkpoint.save(tmp_path), checkpoint, least_margin=0.15) < 0.06
    assert samebits.LLM(tmp_path, device="cpu").info.fp8


@pytest.mark.parametrize(
    ("make", "bound"), [(exl3_ragged_moe, 0.003), (exl3_qwen2_moe, 0.015), (exl3_per_rank, 0.015)]
)
def test_exl3_is_close_to_the_dequantized_model(make, bound, tmp_path):
    assert error_of(make().save(tmp_path, misalign=1), dequantized(make())) < bound


@pytest.mark.parametrize("keep_padding", [False, True])
def test_a_layer_of_an_exl3_model_may_have_plain_experts(keep_padding, tmp_path):
    checkpoint = exl3_qwen2_moe()
    for name in list(checkpoint.tensors):
        if name.startswith("model.layers.0.mlp.experts") and name.endswith(".trellis"):
            dequantize(checkpoint, name.removesuffix(".trellis"), "F16", keep_padding)
    assert error_of(checkpoint.save(tmp_path, misalign=1), dequantized(exl3_qwen2_moe())) < 0.015


@every_model
def test_chunks_change_no_bit(make, quant, tmp_path):
    whole = logits_of(make().save(tmp_path), TOKENS, quant=quant)
    for chunk in (1, 7):
        assert_same_bits(logits_of(tmp_path, TOKENS, chunk, quant=quant), whole)


@every_model
def test_shards_alignment_and_copying_change_no_bit(make, quant, tmp_path):
    plain = logits_of(make().save(tmp_path / "plain"), TOKENS, quant=quant)
    assert_same_bits(logits_of(tmp_path / "plain", TOKENS, quant=quant, copy_weights=False), plain)
    assert_same_bits(
        logits_of(make().save(tmp_path / "odd", shards=3, misalign=1), TOKENS, quant=quant), plain
    )


@pytest.mark.parametrize(
    ("make", "weights"),
    [(make, weights) for make in PLAIN for weights in ("16-bit", "fp8 on load")]
    + [(qwen3_moe, "stored fp8"), (qwen2_moe, "stored fp8")],
)
def test_fused_experts_give_the_bits_of_separate_ones(make, weights, tmp_path):
    checkpoint = make().quantize(scale_dtype="BF16") if weights == "stored fp8" else make()
    quant = "fp8" if weights == "fp8 on load" else None
    separate = logits_of(checkpoint.save(tmp_path / "separate"), TOKENS, quant=quant)
    fused(checkpoint)
    assert not any(".experts.0." in name for name in checkpoint.tensors)
    for misalign, copy_weights in ((0, False), (0, True), (1, False)):
        folder = checkpoint.save(tmp_path / f"fused-{misalign}-{copy_weights}", misalign=misalign)
        assert_same_bits(logits_of(folder, TOKENS, quant=quant, copy_weights=copy_weights), separate)


@pytest.mark.parametrize("make", PLAIN)
@pytest.mark.parametrize("stored", [(), ("1.up_proj", "0.gate_proj")])
def test_quantizing_on_load_equals_a_stored_checkpoint_with_a_plain_router(make, stored, tmp_path):
    partly = make()
    if stored:
        partly.quantize(modules=[module for module in partly.linears if module.endswith(stored)])
    on_load = logits_of(partly.save(tmp_path / "16"), TOKENS, quant="fp8")
    assert_same_bits(on_load, logits_of(make().quantize().save(tmp_path / "8"), TOKENS))


def test_ue8m0_reaches_the_experts(tmp_path):
    checkpoint = qwen3_moe()
    checkpoint.quantize(powers_of_two=True, modules=[m for m in checkpoint.linears if ".experts." in m])
    without = logits_of(checkpoint.save(tmp_path / "without"), TOKENS)
    checkpoint.config["quantization_config"]["scale_fmt"] = "ue8m0"
    assert (logits_of(checkpoint.save(tmp_path / "with"), TOKENS) != without).any()


def test_an_expert_that_is_never_chosen_reaches_no_logit(tmp_path):
    checkpoint = qwen3_moe()
    # With every logit tied, the lowest indices win.
    checkpoint.tensors["model.layers.0.mlp.gate.weight"].array[:] = 0
    plain = logits_of(checkpoint.save(tmp_path / "plain"), TOKENS)
    for expert in range(2, 6):
        name = f"model.layers.0.mlp.experts.{expert}.down_proj.weight"
        checkpoint.tensors[name] = Stored.of("BF16", np.full(checkpoint.tensors[name].array.shape, np.nan))
    assert_same_bits(logits_of(checkpoint.save(tmp_path / "poisoned"), TOKENS), plain)


def test_other_spellings_of_the_config(tmp_path):
    checkpoint = qwen3_moe()
    plain = logits_of(checkpoint.save(tmp_path / "plain"), TOKENS)
    config = checkpoint.config
    config |= {
        "num_local_experts": config.pop("num_experts"),
        "mlp_only_layers": [7],
        "decoder_sparse_step": 1,
    }
    config |= {"shared_expert_intermediate_size": 0, "use_qk_norm": True, "qkv_bias": False}
    config |= {"output_router_logits": True, "router_aux_loss_coef": 0.001}
    assert_same_bits(logits_of(checkpoint.save(tmp_path / "other"), TOKENS), plain)


@pytest.mark.parametrize("scheme", [None, {"quant_method": "exl3"}])
def test_pieces_load_under_any_of_their_schemes(scheme, tmp_path):
    checkpoint = exl3_per_rank()
    plain = logits_of(checkpoint.save(tmp_path / "plain"), TOKENS)
    checkpoint.config["quantization_config"] = scheme
    if scheme:
        del checkpoint.config["hybrid_tr3_tail"]
    assert_same_bits(logits_of(checkpoint.save(tmp_path / "other"), TOKENS), plain)


@pytest.mark.parametrize(
    ("make", "options", "weights"),
    [
        (qwen2_moe, [], "bf16"),
        (ragged_moe, ["--quant", "fp8"], "fp8"),
        (exl3_per_rank, [], "exl3"),
    ],
)
def test_generation_follows_the_logits(make, options, weights, tmp_path):
    model = [make().save(tmp_path / "model"), "--device", "cpu", *options]
    run = command_json("run", *model, "--prompt", "Hi", "--max-tokens", 6)
    assert (run["weights"], run["variants"]["routed_experts"]) == (weights, ["twin"])

    tokens, out = tmp_path / "tokens.json", tmp_path / "logits.safetensors"
    tokens.write_text(json.dumps(run["prompt_tokens"] + run["tokens"][:-1]))
    command_json("logits", *model, "--tokens", tokens, "--out", out)
    assert read_tensors(out)["logits"].array[-len(run["tokens"]) :].argmax(1).tolist() == run["tokens"]


@every_model
def test_the_gpu_gives_the_cpus_bits(make, quant, tmp_path):
    skip_without_gpu()
    on_cpu = logits_of(make().save(tmp_path / "separate"), TOKENS, quant=quant)
    for folder in (tmp_path / "separate", fused(make()).save(tmp_path / "fused", misalign=1)):
        for chunk in (1, 7, len(TOKENS)):
            assert_same_bits(logits_of(folder, TOKENS, chunk, device="cuda", quant=quant), on_cpu)
