"""Models with latent attention are right, and their bits do not depend on how they are stored or cut."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import samebits
from support.checkpoints import Stored, read_tensors, spread, vector_model
from support.exl3_checkpoints import dequantized, random_module
from support.latent_checkpoints import LATENT_MODELS, YARN, deepseek_v3, deepseek_v32, glm_moe_dsa
from support.reference import relative_error, typical_error
from support.running import assert_load_refused, assert_same_bits, command_json, logits_of

TOKENS = [position * 101 % 256 for position in range(45)]
KV_B = "model.layers.0.self_attn.kv_b_proj"
every_model = pytest.mark.parametrize("make", LATENT_MODELS)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_logits_experts_and_tokens_are_those_of_the_vectors(name, device):
    folder = vector_model(name)
    wanted = {key: tensor.array for key, tensor in read_tensors(folder / "expected.safetensors").items()}
    tokens = wanted["input_ids"].tolist()
    logits = logits_of(folder, tokens, device=device)
    assert relative_error(logits, wanted["logits"]) < 0.01
    assert_same_bits(logits_of(folder, tokens, 33), logits)

    def by_layer(suffix):
        return [wanted[key] for key in sorted(wanted) if key.startswith("layers") and key.endswith(suffix)]

    lists = by_layer("index_ids")
    score = samebits.LLM(folder, device=device).score([*tokens, 0], experts=True, blocks=bool(lists))
    np.testing.assert_array_equal(np.sort(score.experts), np.sort(np.stack(by_layer("expert_ids"), 1)))
    if name != "deepseek_v3":
        assert score.blocks == [[ids[ids >= 0].tolist() for ids in row] for row in np.stack(lists, 1)]


VARIANTS = {
    "deepseek_v3": deepseek_v3,
    "queries straight from the input": lambda: deepseek_v3(q_lora_rank=None, rope_scaling=None),
    "RoPE by halves": lambda: deepseek_v3(rope_interleave=False),
    "YaRN without mscale_all_dim": lambda: deepseek_v3(rope_scaling=YARN | {"mscale_all_dim": 0}),
    "YaRN with two weights": lambda: deepseek_v3(rope_scaling=YARN | {"mscale": 0.3}),
    "deepseek_v32": lambda: deepseek_v32(index_topk=40),
    "glm_moe_dsa": lambda: glm_moe_dsa(index_topk=40),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_logits_are_those_of_transformers_which_may_save_them_again(name, tmp_path):
    folder = VARIANTS[name]().save(tmp_path / "first")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = logits_of(folder, TOKENS)
    assert typical_error(logits, model(torch.tensor([TOKENS])).logits[0].detach().numpy()) < 0.02
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(logits_of(tmp_path / "again", TOKENS), logits)
    assert samebits.LLM(tmp_path / "again").info.config == samebits.LLM(folder).info.config


def test_within_its_budget_a_sparse_layer_has_the_bits_of_a_dense_one(device, saved):
    dense, sparse = (logits_of(saved(make), TOKENS, device=device) for make in (deepseek_v3, deepseek_v32))
    assert_same_bits(sparse[:12], dense[:12])
    assert relative_error(sparse[30:], dense[30:]) > 0.1


@pytest.mark.parametrize(
    "sharing",
    [{"indexer_types": ["full", "shared", "full"]}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}],
)
def test_the_ways_to_share_lists_mean_the_same(sharing, saved, tmp_path):
    other = samebits.LLM(glm_moe_dsa(index_topk_pattern=None, **sharing).save(tmp_path))
    assert other.info.config == samebits.LLM(saved(glm_moe_dsa)).info.config


@every_model
def test_block_fp8_has_the_bits_of_quantizing_on_load(make, device, tmp_path):
    stored, plain = make().quantize(), make()
    for module in (module for module in plain.linears if module.endswith("kv_b_proj")):
        codes, scales = (stored.tensors[f"{module}.{part}"].values for part in ("weight", "weight_scale_inv"))
        plain.tensors[f"{module}.weight"] = Stored.of("BF16", codes * spread(scales, codes.shape))
    logits = logits_of(stored.save(tmp_path / "stored"), TOKENS, device=device)
    assert_same_bits(logits_of(plain.save(tmp_path / "plain"), TOKENS, 7, quant="fp8"), logits)
    assert 0 < typical_error(logits[:12], logits_of(tmp_path / "plain", TOKENS)[:12]) < 0.2


@every_model
def test_exl3_with_mixed_widths_is_near_its_dequantized_equal(make, device, tmp_path):
    checkpoint = make().in_exl3()
    logits = logits_of(checkpoint.save(tmp_path / "exl3"), TOKENS, device=device)
    assert typical_error(logits, logits_of(dequantized(checkpoint).save(tmp_path / "plain"), TOKENS)) < 0.03
    assert_same_bits(logits_of(tmp_path / "exl3", TOKENS, 7), logits)


def test_fp8_beside_exl3_experts_may_be_stored_or_made_on_load(device, tmp_path):
    plain, stored = (glm_moe_dsa().in_exl3(only=".experts.") for _ in range(2))
    stored.quantize(
        modules=[name for name in stored.linears if ".experts." not in name and "kv_b" not in name]
    )
    stored.config["hybrid_tr3_tail"] = {"format": "exl3-trellis"}
    logits = logits_of(stored.save(tmp_path / "stored"), TOKENS, device=device, cache="nvfp4")
    assert_same_bits(logits_of(plain.save(tmp_path / "plain"), TOKENS, 7, quant="fp8", cache="nvfp4"), logits)


@pytest.mark.parametrize("quantized", [False, True])
def test_an_update_of_kv_b_proj_has_the_bits_of_loading_it(quantized, device, saved, tmp_path):
    changed = glm_moe_dsa()
    changed.change(KV_B, {".weight": Stored.of("BF16", changed.tensors[f"{KV_B}.weight"].values[::-1])})
    folder = (changed.quantize(modules=[KV_B]) if quantized else changed).save(tmp_path)
    llm = samebits.LLM(saved(glm_moe_dsa), device=device)
    before = llm.logits(TOKENS).logits_sha256
    llm.update_weights(folder)
    assert before != llm.logits(TOKENS).logits_sha256 == samebits.LLM(folder).logits(TOKENS).logits_sha256


@pytest.mark.parametrize(("make", "cache"), [(deepseek_v3, "fp8"), (glm_moe_dsa, "nvfp4")])
def test_verify_passes_with_a_quantized_cache_and_the_draft_head(make, cache, device, saved):
    result = command_json("verify", saved(make), "--device", device, "--cache", cache, "--draft", "mtp")
    exercised = {mode["name"] for mode in result["modes"] if mode["status"] == "same"}
    assert exercised >= {"head drafts", "combined with the head", "prefix reuse", "small cache"}
    assert ("chosen tokens" in exercised) == (make is glm_moe_dsa)


def test_kld_over_2047_positions_has_the_same_digits_for_any_chunk(device, tmp_path):
    folder = glm_moe_dsa(max_position_embeddings=2048).save(tmp_path)
    reference, model = (samebits.LLM(folder, device=device, cache=cache) for cache in (None, "nvfp4"))
    tokens = [position * position % 251 for position in range(2048)]
    one, other = (samebits.kld(reference, model, tokens, positions=2047, chunk=chunk) for chunk in (2047, 97))
    assert (one.mean, one.max, one.perplexity) == (other.mean, other.max, other.perplexity)
    assert (one.positions, one.mean > 0) == (2047, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_lora_rank": 256}, '"kv_lora_rank" = 256 is not supported'),
        ({"qk_rope_head_dim": 32}, '"qk_rope_head_dim" = 32 is not supported'),
        ({"v_head_dim": 20}, '"v_head_dim" must be a multiple of 8'),
        ({"attention_bias": True}, '"attention_bias" = true is not supported'),
        ({"scoring_func": "softmax"}, '"scoring_func" = "softmax" is not supported'),
        ({"topk_method": "greedy"}, '"topk_method" = "greedy" is not supported'),
        ({"n_group": 3}, '"n_group" = 3 must divide the 4 experts'),
        ({"num_experts_per_tok": 3}, '"topk_group" = 1 leaves fewer experts'),
        ({"moe_layer_freq": 2}, '"moe_layer_freq" = 2 is not supported'),
        ({"mlp_layer_types": ["dense"]}, '"mlp_layer_types" must list 3 layers'),
        ({"q_lora_rank": None}, '"q_lora_rank" is null, but the indexer needs one'),
        ({"index_n_heads": 4}, '"index_n_heads" must be a multiple of 8'),
        ({"index_topk": 4096}, '"index_topk" must be at most 2048'),
        ({"index_topk_pattern": "FS"}, '"index_topk_pattern" must be 3 letters'),
        ({"index_topk_pattern": "SFF"}, "leaves the first layer without an indexer"),
        ({"max_position_embeddings": 1 << 21}, "an indexer takes at most 1048576"),
        ({"rope_scaling": YARN | {"truncate": False}}, '"rope_scaling.truncate" = false is not supported'),
    ],
)
def test_unsupported_options_are_refused_by_name(options, cause, tmp_path):
    assert_load_refused(glm_moe_dsa(**options).save(tmp_path), cause)


def test_a_kv_b_proj_in_exl3_is_refused_by_name(tmp_path):
    checkpoint = deepseek_v3().in_exl3().change(KV_B, {".weight": None})
    checkpoint.tensors |= random_module(KV_B, 512, 128, 4, "mcg")
    assert_load_refused(checkpoint.save(tmp_path), f"{KV_B} is exl3, but must be stored in 16 bits")


def test_only_a_draft_head_may_follow_the_last_layer(tmp_path):
    assert_load_refused(
        deepseek_v3(num_hidden_layers=1).save(tmp_path), "tensors that its architecture does not use"
    )
