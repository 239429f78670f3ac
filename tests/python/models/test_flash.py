"""MiMo, GLM-5.3-Flash and DeepSeek-V4 are right, however they are stored or cut."""

import re

import numpy as np
import pytest

import samebits
from support.checkpoints import Stored, vector_model
from support.exl3_checkpoints import dequantized
from support.flash_checkpoints import PLAIN_MODELS, QUANTIZED_MODELS, FlashCheckpoint, expected_of
from support.native_requests import alone, engine_for, load, promised
from support.reference import relative_error, typical_error
from support.running import assert_load_refused, assert_same_bits, command_json, logits_of

TOKENS = [position * 101 % 128 for position in range(140)]
every_plain_model = pytest.mark.parametrize("name", PLAIN_MODELS)


@pytest.mark.parametrize("name", PLAIN_MODELS + QUANTIZED_MODELS)
def test_logits_experts_and_blocks_are_those_of_the_vectors(name, device):
    folder, wanted = vector_model(name), expected_of(name)
    tokens = wanted["input_ids"].tolist()
    logits = logits_of(folder, tokens, device=device)
    assert relative_error(logits, wanted["logits"]) < (0.01 if name in PLAIN_MODELS else 0.065)
    for chunk in (1, 33):
        assert_same_bits(logits_of(folder, tokens, chunk), logits)

    def by_layer(suffix):
        return [wanted[key] for key in sorted(wanted) if key.startswith("layers") and key.endswith(suffix)]

    lists = by_layer("index_ids")
    score = samebits.LLM(folder, device=device).score([*tokens, 0], experts=True, blocks=bool(lists))
    np.testing.assert_array_equal(np.sort(score.experts), np.sort(np.stack(by_layer("expert_ids"), 1)))
    if lists:
        assert score.blocks == [[ids[ids >= 0].tolist() for ids in row] for row in np.stack(lists, 1)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mimo_v2", ["--cache", "fp8", "--draft", "mtp"]),
        ("glm5_next", ["--cache", "nvfp4", "--draft", "mtp"]),
        ("deepseek_v4", ["--cache", "fp8"]),
        ("deepseek_v4_fp4", ["--draft", "mtp"]),
    ],
)
def test_verify_passes(name, options, device):
    result = command_json("verify", vector_model(name), "--device", device, *options)
    exercised = {mode["name"] for mode in result["modes"] if mode["status"] == "same"}
    assert exercised >= {"prefix reuse", "small cache"}
    assert ("head drafts" in exercised) == ("mtp" in options)


@every_plain_model
@pytest.mark.parametrize("page_size", [16, 48, 208])
def test_drafts_and_reused_prefixes_change_nothing_at_the_edge_of_a_block(name, page_size, device):
    """Each prompt goes on from the saved state of the one before, and its drafts cross token 128 or 256."""
    requests = [
        samebits._native.Request(prompt=(TOKENS * 2)[:length], max_tokens=14)
        for length in (121, 126, 137, 250, 250)
    ]
    model = load(vector_model(name), device)
    engine = engine_for(model, page_size=page_size, draft_model=model, draft_tokens=5, chunk=50)
    got = [engine.complete([request])[0] for request in requests]
    assert promised(got) == promised(alone(vector_model(name), requests))
    assert got[-1].reused_tokens == 240
    assert all(each.accepted_tokens > 0 for each in got)


@every_plain_model
def test_an_fp8_cache_is_near_the_plain_one(name):
    tokens = expected_of(name)["input_ids"].tolist()
    plain, quantized = (logits_of(vector_model(name), tokens, cache=each) for each in (None, "fp8"))
    assert 0 < typical_error(quantized, plain) < 0.05


def test_what_has_left_a_window_takes_no_memory(tmp_path):
    def cache_bytes(tokens):
        llm = samebits.LLM(tmp_path, cache_tokens=tokens)
        llm.generate([TOKENS], 1)
        return llm.stats().cache_bytes

    FlashCheckpoint("mimo_v2_flash").save(tmp_path)
    # The full layer's one head of keys and of values. The tables of RoPE have stopped growing.
    assert cache_bytes(16384) - cache_bytes(8192) == 8192 * (192 + 128) * 2


@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_mxfp4_has_the_bits_of_its_weights_in_bf16(name, device, tmp_path):
    packed, wide = vector_model(name), FlashCheckpoint(name).widen_experts().save(tmp_path)
    assert_same_bits(logits_of(packed, TOKENS, device=device), logits_of(wide, TOKENS))
    assert [samebits.LLM(folder).info.mxfp4 for folder in (packed, wide)] == [True, False]


def test_a_fused_projection_in_shards_has_the_bits_of_three(device, tmp_path):
    fused = FlashCheckpoint("mimo_v2", attention_projection_layout="split").widen_projections()
    apart = FlashCheckpoint("mimo_v2").widen_projections().split_projections()
    assert_same_bits(
        logits_of(fused.save(tmp_path / "fused"), TOKENS, device=device),
        logits_of(apart.save(tmp_path / "apart"), TOKENS),
    )


@pytest.mark.parametrize(
    ("name", "plain"),
    [("mimo_v2_flash", "o_proj"), ("glm5_next", r"layers.0.self_attn|indexer|kv_b"), ("deepseek_v4", "wo_a")],
)
def test_block_fp8_has_the_bits_of_quantizing_on_load(name, plain, device, tmp_path):
    stored = FlashCheckpoint(name)
    stored.quantize(modules=[module for module in stored.linears if not re.search(plain, module)])
    logits = logits_of(stored.save(tmp_path), TOKENS, device=device)
    assert_same_bits(logits_of(vector_model(name), TOKENS, 7, quant="fp8"), logits)
    assert 0 < typical_error(logits[:16], logits_of(vector_model(name), TOKENS)[:16]) < 0.2


@every_plain_model
def test_exl3_with_mixed_widths_is_near_its_dequantized_equal(name, device, tmp_path):
    checkpoint = FlashCheckpoint(name).slice_groups().in_exl3()
    logits = logits_of(checkpoint.save(tmp_path / "exl3"), TOKENS, device=device)
    assert typical_error(logits, logits_of(dequantized(checkpoint).save(tmp_path / "plain"), TOKENS)) < 0.03
    assert_same_bits(logits_of(tmp_path / "exl3", TOKENS, 7), logits)


def test_the_groups_of_wo_a_may_be_stored_apart(tmp_path):
    sliced = FlashCheckpoint("deepseek_v4").slice_groups().save(tmp_path)
    assert_same_bits(logits_of(sliced, TOKENS), logits_of(vector_model("deepseek_v4"), TOKENS))


def test_mimo_s_exl3_experts_take_activations_past_f16(device, tmp_path):
    """Its up projections grow by 2^18, and its down projections shrink by as much."""
    usual, large = (FlashCheckpoint("mimo_v2_flash").in_exl3(only=".experts.") for _ in range(2))
    for name, tensor in usual.tensors.items():
        if name.endswith(("down_proj.suh", "down_proj.svh")):  # So that they stay exact in f16.
            usual.tensors[name] = Stored.of("F16", np.copysign(1 / 8, tensor.values))
    for name, tensor in usual.tensors.items():
        power = {"up_proj.suh": 9, "up_proj.svh": 9, "down_proj.suh": -9, "down_proj.svh": -9}.get(
            ".".join(name.split(".")[-2:]), 0
        )
        large.tensors[name] = Stored.of("F16", tensor.values * 2.0**power) if power else tensor
    logits = logits_of(large.save(tmp_path / "large"), TOKENS, device=device)
    assert relative_error(logits, logits_of(usual.save(tmp_path / "usual"), TOKENS)) < 0.001


@every_plain_model
def test_an_update_reaches_every_tensor(name, device, tmp_path):
    other = FlashCheckpoint(name)
    other.tensors = {
        key: Stored(each.dtype, np.roll(each.array, 1, 0)) for key, each in other.tensors.items()
    }
    llm = samebits.LLM(other.save(tmp_path), device=device)
    before = llm.logits(TOKENS).logits_sha256
    llm.update_weights(vector_model(name))
    assert (
        before
        != llm.logits(TOKENS).logits_sha256
        == samebits.LLM(vector_model(name)).logits(TOKENS).logits_sha256
    )


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [("mlp.experts.0.up_proj", "an MXFP4 module"), ("self_attn.qkv_proj", "for each of its shards")],
)
def test_what_cannot_be_updated_is_refused_by_name(tensor, cause):
    name = f"model.layers.{int('experts' in tensor)}.{tensor}.weight"
    with pytest.raises(samebits.InvalidArgument, match=f"{name} .*{cause}"):
        samebits.LLM(vector_model("mimo_v2")).update_weights({name: np.zeros((128, 128), "f4")})


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("mimo_v2", {"v_head_dim": 192}, '"v_head_dim" = 192 is not supported'),
        ("mimo_v2", {"hybrid_layer_pattern": None}, '"hybrid_layer_pattern" is missing'),
        ("mimo_v2", {"mlp_layer_types": ["sparse"] * 2}, '"moe_layer_freq" contradicts "mlp_layer_types"'),
        (
            "mimo_v2",
            {"rope_parameters": {"sliding_attention": {"rope_theta": 7}}},
            '"swa_rope_theta" = 10000 contradicts',
        ),
        ("mimo_v2", {"moe_layer_freq": 1}, '"moe_layer_freq" must list 2 layers'),
        ("mimo_v2", {"sliding_window_size": 33}, '"sliding_window" = 32 contradicts'),
        ("mimo_v2", {"partial_rotary_factor": 0.5}, "must rotate 64 values, not 96"),
        ("mimo_v2", {"swa_num_key_value_heads": 1}, "must be a multiple of num_key_value_heads"),
        ("mimo_v2", {"add_swa_attention_sink_bias": False}, "attention_sink_bias"),
        ("glm5_next", {"index_kpool": 16}, '"text_config.index_kpool" = 16 is not supported'),
        ("glm5_next", {"index_topk": 30}, "must be a multiple of 4, not 30"),
        ("glm5_next", {"indexer_types": ["full", "shared"]}, 'has "shared", which is not supported'),
        ("glm5_next", {"qk_rope_head_dim": 64}, 'qk_rope_head_dim" = 64 is not supported'),
        ("glm5_next", {"linear_attn_config": {"gate_lower_bound": -20}}, "must be from -5 to below 0"),
        ("glm5_next", {"linear_head_dim": 64}, "contradicts"),
        ("glm5_next", {"hc_mult": 2}, 'hc_mult" = 2 is not supported'),
        ("deepseek_v4", {"compress_ratios": [0, 4]}, "for each of 3 layers"),
        ("deepseek_v4", {"compress_ratios": [0, 4, 64]}, "must list 0, 4 or 128"),
        ("deepseek_v4", {"o_groups": 3}, '"o_groups" = 3 does not divide the 4 heads'),
        ("deepseek_v4", {"scoring_func": "sigmoid"}, '"scoring_func" = "sigmoid" is not supported'),
        (
            "deepseek_v4",
            {"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 1}},
            "has an mscale",
        ),
        ("deepseek_v4_fp4", {"expert_dtype": "fp6"}, '"fp6" is not supported'),
    ],
)
def test_unsupported_options_are_refused_by_name(name, options, cause, tmp_path):
    assert_load_refused(FlashCheckpoint(name, **options).save(tmp_path), cause)


def test_a_hash_table_that_names_no_expert_is_refused(tmp_path):
    checkpoint = FlashCheckpoint("deepseek_v4")
    checkpoint.tensors["layers.0.ffn.gate.tid2eid"] = Stored("I64", np.full((128, 2), 2**32 + 1))
    assert_load_refused(
        checkpoint.save(tmp_path), "tid2eid holds 4294967297, but must hold numbers from 0 to 3"
    )


def test_mxfp4_outside_the_experts_is_refused(tmp_path):
    checkpoint = FlashCheckpoint("deepseek_v4_fp4")
    for part in ("weight", "scale"):
        checkpoint.tensors[f"layers.0.ffn.shared_experts.w1.{part}"] = checkpoint.tensors[
            f"layers.0.ffn.experts.0.w1.{part}"
        ]
    assert_load_refused(checkpoint.save(tmp_path), "shared_experts.w1.weight is MXFP4")
