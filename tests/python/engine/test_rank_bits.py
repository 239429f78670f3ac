"""Any number of ranks gives the bits of one."""

import json

import pytest

import samebits
from samebits import _native
from support import exl3_checkpoints, hybrid_checkpoints, latent_checkpoints, moe_checkpoints
from support.checkpoints import MODELS, Checkpoint, biased_llama, qwen2, ragged_llama, vector_model
from support.conversations import ChatCheckpoint
from support.flash_checkpoints import FlashCheckpoint
from support.native_requests import engine_for
from support.running import command_json, skip_without_gpu

PROMPT = [position * 37 % 128 for position in range(70)]


def many_heads():
    """Five KV heads of 64, which are three blocks; and three key heads in the delta net."""
    heads = {"num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 64}
    heads |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "intermediate_size": 416}
    return hybrid_checkpoints.HybridCheckpoint("qwen3_5", ["linear_attention", "full_attention"], **heads)


def exl3_many_heads():
    return hybrid_checkpoints.exl3_hybrid(many_heads())


def fp8_qwen3():
    return Checkpoint("qwen3").quantize()


def ragged_shared_expert():
    return moe_checkpoints.qwen2_moe(hidden_size=75)


def fused_moe():
    return moe_checkpoints.fused(moe_checkpoints.qwen3_moe())


def latent_heads():
    """Five heads of 192, which go in pairs."""
    return latent_checkpoints.glm_moe_dsa(num_attention_heads=5, qk_nope_head_dim=128)


def dense_latent_heads():
    return latent_checkpoints.deepseek_v3(
        num_attention_heads=5, qk_nope_head_dim=64, max_position_embeddings=4096, rope_scaling=None
    )


def exl3_latent_heads():
    return latent_checkpoints.deepseek_v3(
        num_attention_heads=3, qk_nope_head_dim=64, q_lora_rank=None
    ).in_exl3()


def wide_shared_expert():
    """Its three blocks of columns are also those that the ranks add."""
    return moe_checkpoints.qwen2_moe(hidden_size=300)


def fused_delta_net():
    return FlashCheckpoint("glm5_next").fuse_delta_net()


def shards_inside_blocks():
    return FlashCheckpoint("mimo_v2").widen_projections()


def mimo_heads():
    return FlashCheckpoint("mimo_v2").widen_projections().split_projections()


def sliced_groups():
    return FlashCheckpoint("deepseek_v4").slice_groups().in_exl3()


CASES = [
    (biased_llama, {}),
    (ragged_llama, {"quant": "fp8"}),
    (qwen2, {"cache": "fp8"}),
    (fp8_qwen3, {}),
    (exl3_checkpoints.seeded_llama, {}),
    (fused_moe, {"quant": "fp8", "copy_weights": False}),
    (moe_checkpoints.ragged_moe, {}),
    (ragged_shared_expert, {}),
    (moe_checkpoints.exl3_qwen2_moe, {}),
    (moe_checkpoints.exl3_per_rank, {}),
    (many_heads, {"quant": "fp8", "cache": "fp8"}),
    (exl3_many_heads, {}),
    (hybrid_checkpoints.qwen3_5_moe, {}),
    (hybrid_checkpoints.qwen4_exp, {}),
    (latent_checkpoints.deepseek_v3, {"quant": "fp8", "draft": "mtp"}),
    (latent_checkpoints.deepseek_v32, {"cache": "fp8"}),
    (latent_checkpoints.glm_moe_dsa, {"cache": "nvfp4", "draft": "mtp"}),
    (latent_heads, {"quant": "fp8", "draft": "mtp"}),
    (exl3_latent_heads, {}),
    (wide_shared_expert, {}),
    (fused_delta_net, {}),
    (shards_inside_blocks, {"quant": "fp8"}),
    (mimo_heads, {}),
    (sliced_groups, {}),
    ("qwen4_exp_mtp", {"draft": "mtp"}),
    ("mimo_v2", {"draft": "mtp"}),
    ("mimo_v2_flash", {"quant": "fp8"}),
    ("glm5_next", {"draft": "mtp"}),
    ("deepseek_v4", {"cache": "fp8"}),
    ("deepseek_v4_fp4", {"draft": "mtp"}),
]


@pytest.fixture(scope="module")
def kept():
    """A model for each count of ranks, so that later ones find their processes running."""
    models = {}
    yield models
    models.clear()


@pytest.fixture
def load(kept, device, monkeypatch):
    if device == "cuda":
        monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        monkeypatch.setenv("NCCL_MAX_CTAS", "2")

    def load(folder, ranks, **options):
        llm = kept[ranks, device] = samebits.LLM(folder, device=device, ranks=ranks, **options)
        return llm

    return load


def promised(generations):
    return [(each.tokens, each.logprobs, each.logits_sha256) for each in generations]


@pytest.mark.parametrize(("model", "options"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_every_model_has_one_hash(model, options, load, device, saved):
    folder = vector_model(model) if isinstance(model, str) else saved(model)

    def answers(ranks):
        llm = load(folder, ranks, **{"draft": "ngram", "chunk": 48} | options)
        return promised(llm.generate([PROMPT[:3], PROMPT[:50]], 4, temperature=1, seed=1, stop_tokens=[]))

    counts = (2, 3, 4, 8) if device == "cpu" else (2, 4)  # Ranks that share a GPU take slow turns.
    assert [answers(ranks) for ranks in counts] == [answers(1)] * len(counts)


@pytest.mark.parametrize(
    ("make", "ranks", "options"),
    [
        (many_heads, 3, ["--cache", "fp8"]),
        (latent_checkpoints.glm_moe_dsa, 2, ["--draft", "mtp"]),
        (dense_latent_heads, 2, []),
    ],
)
def test_verify_passes_and_holds_the_ranks_to_one_cpu(make, ranks, options, load, device, saved):
    result = command_json("verify", saved(make), "--device", device, "--ranks", ranks, *options)
    exercised = {mode["name"] for mode in result["modes"] if mode["status"] == "same"}
    assert exercised >= {"prefix reuse", "small cache", "model drafts", "combined", "cpu"}
    assert ("divided cache" in exercised) == (make is not many_heads)
    assert ("dealt segments" in exercised) == (make is dense_latent_heads)
    assert result["ranks"] == ranks


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (latent_checkpoints.deepseek_v3, {"draft": "mtp"}),
        (latent_checkpoints.deepseek_v32, {"cache": "fp8"}),
        (latent_heads, {"cache": "nvfp4", "draft": "mtp"}),
        ("glm5_next", {"draft": "mtp"}),
    ],
)
def test_a_divided_cache_has_the_bits_of_a_whole_one(model, options, load, device, saved):
    folder = vector_model(model) if isinstance(model, str) else saved(model)
    # Later requests arrive beside decoding ones, and reuse a prefix.
    prompts = [PROMPT[:3], PROMPT[:60], PROMPT[5:45], PROMPT[:60] + PROMPT[:30]]

    def answers(ranks):
        engine = engine_for(
            load(folder, ranks, **options)._model,
            divide_cache=True,
            max_streams=3,
            chunk=40,
            graphs=True,
            shuffle_pages=1,
            draft_tokens=2,
            draft_head="draft" in options,
        )
        done = engine.complete([_native.Request(prompt, max_tokens=6) for prompt in prompts])
        assert ("lend_rows" in engine.stats().variants) == (ranks > 1)
        assert done[-1].reused_tokens > 0
        return [each.logits_sha256 for each in done]

    assert [answers(ranks) for ranks in (3, 8 if device == "cpu" else 2)] == [answers(1)] * 2


@pytest.mark.parametrize(
    ("ranks", "cache", "length", "cache_tokens"),
    [(2, None, 2046, 0), (3, "fp8", 60, 0), (8, "nvfp4", 60, 0), (3, None, 120, 192)],
)
def test_ranks_compute_whole_segments_of_a_dense_cache(
    ranks, cache, length, cache_tokens, load, device, saved
):
    if device != "cpu" and ranks > 3:
        pytest.skip("ranks that share a GPU take turns")
    # At the greatest length, one decodes into its third segment, and another into its second.
    tokens = [position * 37 % 127 for position in range(length)]
    prompts = [tokens, PROMPT[5:40], tokens[: length // 2 - 3] + PROMPT[:2]]

    def answers(ranks):
        engine = engine_for(
            load(saved(dense_latent_heads), ranks, cache=cache, draft="mtp")._model,
            divide_cache=True,
            cache_tokens=cache_tokens,
            graphs=True,
            shuffle_pages=1,
            draft_tokens=2,
            draft_head=True,
        )
        done = engine.complete([_native.Request(prompt, max_tokens=5) for prompt in prompts])
        assert done[-1].reused_tokens > 0
        return [each.logits_sha256 for each in done], engine.stats().variants

    hashes, variants = answers(ranks)
    assert hashes == answers(1)[0]
    # No rank of the small cache has room for the first request's segment, so its rows are lent.
    assert "latent_merge" in variants or cache_tokens > 0


def test_a_dense_cache_takes_less_of_each_rank(load, saved):
    def bytes_per_token(ranks):
        model = load(saved(dense_latent_heads), ranks)._model
        small, large = (
            engine_for(model, divide_cache=True, cache_tokens=tokens).stats().cache_bytes
            for tokens in (1024, 2048)
        )
        return (large - small) / 1024

    # RoPE's table stays whole, and so do the rows of one more layer.
    layers = dense_latent_heads().config["num_hidden_layers"]
    expected = [256 + layers * 1152 / ranks + 1152 for ranks in (2, 4)]
    assert [bytes_per_token(ranks) for ranks in (2, 4)] == expected


def test_masks_stop_strings_and_penalties_reach_every_rank(load, saved):
    schema = {"type": "array", "items": {"enum": [1, 20, 300]}, "minItems": 4, "maxItems": 4}
    requests = [
        samebits.Request("Numbers?", json_schema=schema, n=2),
        samebits.Request("Any?", stop=list("aeiou"), min_p=0.1, logit_bias={5: -100}),
        samebits.Request("Long?", repetition_penalty=1.3, top_logprobs=2, prompt_logprobs=True),
    ]
    alone, divided = (
        load(saved(ChatCheckpoint), ranks, graphs=True).generate(requests, 60, temperature=1, seed=3)
        for ranks in (1, 3)
    )
    assert promised(divided) == promised(alone)
    assert [each.finish for each in divided[:3]] == ["stop_token", "stop_token", "stop_string"]


def test_a_receipt_from_ranks_replays_on_one_cpu(load, device, tmp_path, saved):
    receipt, folder = tmp_path / "receipt.json", saved(fp8_qwen3)
    options = "--device", device, "--ranks", 4, "--max-tokens", 6, "--raw"
    command_json("run", folder, "--prompt", "Hello", "--receipt", receipt, *options)
    assert command_json("replay", receipt, "--device", "cpu")["confirmed"]
    assert "ranks" not in json.loads(receipt.read_text())


def test_kld_of_a_model_from_itself_is_zero(load, device):
    folder = MODELS / "qwen3"
    arguments = folder, "--tokens", folder / "expected.safetensors", "--max", 0
    assert command_json("kld", folder, *arguments, "--device", device, "--ranks", 2)["passed"]


def test_a_rank_caches_only_its_heads(load):
    def cache_bytes(ranks, tokens):
        return load(MODELS / "qwen3", ranks, cache_tokens=tokens).stats().cache_bytes

    alone, divided = (cache_bytes(ranks, 16384) - cache_bytes(ranks, 8192) for ranks in (1, 2))
    assert alone == 2 * divided > 0


def test_too_few_gpus_are_refused(monkeypatch):
    skip_without_gpu()
    monkeypatch.delenv("NCCL_MULTI_RANK_GPU_ENABLE", raising=False)
    with pytest.raises(samebits.DeviceError, match="64 ranks need 64 GPUs from cuda:0 on, but there are"):
        samebits.LLM(MODELS / "llama", ranks=64)
