"""The narrowest models that the engine takes, for tests that run very many tokens."""

import math

from support.checkpoints import Checkpoint, Stored, uniform
from support.hybrid_checkpoints import HybridCheckpoint

_HIDDEN = 64
_SIZES = {
    "hidden_size": _HIDDEN,
    "intermediate_size": _HIDDEN,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 32768,
}


def small_dense(layers=2, vocabulary=256):
    checkpoint = Checkpoint("llama")
    checkpoint.config |= _SIZES | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    checkpoint.config["tie_word_embeddings"] = False
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    values = {"model.embed_tokens": uniform("embeddings", vocabulary, _HIDDEN), "model.norm": [1] * _HIDDEN}
    values["lm_head"] = _matrix("lm_head", vocabulary)
    for layer in (f"model.layers.{index}." for index in range(layers)):
        values |= {layer + name: _matrix(layer + name, _HIDDEN) for name in matrices}
        values |= {f"{layer}{name}_layernorm": [1] * _HIDDEN for name in ("input", "post_attention")}
    checkpoint.tensors = {f"{name}.weight": Stored.of("BF16", each) for name, each in values.items()}
    return checkpoint


def small_hybrid():
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    return HybridCheckpoint("qwen3_5", ["linear_attention", "full_attention"], **heads, **_SIZES)


def _matrix(name, outputs):
    return uniform(name, outputs, _HIDDEN) * 2 / math.sqrt(_HIDDEN)
