"""A hybrid checkpoint that is damaged or unsupported is refused by name."""

import functools
from copy import copy

import numpy as np
import pytest

from support.checkpoints import Stored, zeros
from support.hybrid_checkpoints import qwen3_5, qwen4_exp, wrapped
from support.running import assert_load_refused

LAYER = "model.language_model.layers.2."
NGRAMS = "ple.ple_embedding."
published = functools.cache(lambda make: wrapped(make()))


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (qwen3_5, "layer_types", ["linear_attention", "sliding_attention", "linear_attention"]),
        (qwen3_5, "layer_types", ["linear_attention"]),
        (qwen3_5, "linear_key_head_dim", 96),
        (qwen3_5, "linear_value_head_dim", 0),
        (qwen3_5, "linear_conv_kernel_dim", 100),
        (qwen3_5, "attn_output_gate", False),
        (qwen3_5, "model_type", "llama"),
        (qwen3_5, "an_option_of_tomorrow", 1),
        (qwen4_exp, "linear_num_key_heads", 3),
        (qwen4_exp, "output_gate_type", "tanh"),
        (qwen4_exp, "hc_count", 1),
        (qwen4_exp, "indexer_budget", 30),
        (qwen4_exp, "indexer_kv_heads", 2),
        (qwen4_exp, "ple_layer_ids", [0]),
        (qwen4_exp, "ple_layer_ids", [5]),
        (qwen4_exp, "ple_embed_dim", 250),
        (qwen4_exp, "eos_token_id", None),
    ],
)
def test_config_options(make, key, value, tmp_path):
    checkpoint = copy(published(make))
    checkpoint.config = checkpoint.config | {"text_config": checkpoint.config["text_config"] | {key: value}}
    assert_load_refused(checkpoint.save(tmp_path), key)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("linear_attn.A_log", None),
        ("linear_attn.dt_bias", zeros("BF16", 2)),
        ("linear_attn.conv1d.weight", zeros("BF16", 1024, 1, 3)),
        ("linear_attn.conv1d.bias", zeros("BF16", 1024)),
        ("attn_hyper_connection.block_inject_weight.weight", None),
        (f"{NGRAMS}layer_multipliers", zeros("F32", 3)),
        (f"{NGRAMS}ngram_embedding.shard_3.weight", zeros("BF16", 144, 8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors(name, tensor, tmp_path):
    checkpoint = copy(published(qwen4_exp)).change(LAYER, {name: tensor})
    assert_load_refused(checkpoint.save(tmp_path), LAYER + name)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("ngram_heads_vocab_sizes", zeros("I64", 16), "head 0 has size 0"),
        ("ngram_heads_offsets", Stored.of("I64", np.full(16, 10**6)), "from row 1000000 on"),
        ("ngram_heads_offsets", Stored.of("I64", np.full(16, -1)), "from row -1 on"),
        ("ngram_embedding.shard_3.weight", None, f"{LAYER}{NGRAMS}ngram_embedding"),
    ],
    ids=["empty head", "offset too large", "negative offset", "missing shard"],
)
def test_hashes_that_would_miss_the_table(name, tensor, cause, tmp_path):
    assert_load_refused(
        copy(published(qwen4_exp)).change(LAYER + NGRAMS, {name: tensor}).save(tmp_path), cause
    )
