"""Tiny checkpoints with delta nets, made from a seed. hybrid_expected.py runs them through transformers."""

import itertools
import math

import numpy as np

from support.checkpoints import MODELS, Checkpoint, Hole, Stored, module_shape, read_tensors, uniform, words
from support.exl3_checkpoints import random_module
from support.moe_checkpoints import as_exl3, mlp_modules

BOUND = 0.03  # Of the relative error in logits.
KEPT_COLUMNS = slice(None, None, 8)  # Of transformers' logits.
EOS = 2
_DELTA, _ATTENTION = "linear_attention", "full_attention"
_HEAD = 128  # Of delta nets and of the indexer.
_CLASSES = {"qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe", "qwen4_exp": "Qwen4Exp"}
_COMMON = {
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": _HEAD,
    "linear_value_head_dim": _HEAD,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "patch_size": 2}


class HybridCheckpoint(Checkpoint):
    def __init__(self, kind, layer_types, blank_table=False, **options):
        super().__init__("qwen3")
        self.kind = kind
        self.config = _COMMON | options | {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}
        self.config |= {"model_type": f"{kind}_text", "architectures": [f"{_CLASSES[kind]}ForCausalLM"]}
        self.tensors, self._shapes, self._blank_table = {}, {}, blank_table
        self._add_model()

    @property
    def linears(self):
        """Those that `--quant fp8` quantizes."""
        modules = [name.removesuffix(".weight") for name in self.tensors if name.endswith(".weight")]
        large = [module for module in modules if module.endswith(("_proj", "in_proj_qkv", "in_proj_z"))]
        return [module for module in large if ".indexer." not in module]

    def shape_of(self, module):
        return self._shapes.get(module) or super().shape_of(module)

    def _add(self, name, *shape, scale=1.0, mean=0.0, dtype="BF16"):
        self.tensors[name] = Stored.of(dtype, mean + scale * uniform(name, *shape))

    def _add_matrix(self, module, outputs, inputs, gain=None):
        gain = gain or (5 if "hc_count" in self.config else 2)  # A mean of gated streams is small.
        self._shapes[module] = outputs, inputs
        self._add(f"{module}.weight", outputs, inputs, scale=gain / math.sqrt(inputs))

    def _add_norm(self, module, size):
        self._add(f"{module}.weight", size, scale=0.75)  # It counts from 1.

    def _add_model(self):
        config, hidden = self.config, self.config["hidden_size"]
        tied = config["tie_word_embeddings"]  # Large tied embeddings would only ever repeat a token.
        self._add("model.embed_tokens.weight", config["vocab_size"], hidden, scale=0.2 if tied else 2)
        if not tied:
            self._add_matrix("lm_head", config["vocab_size"], hidden)
        for index, kind in enumerate(config["layer_types"]):
            layer = f"model.layers.{index}"
            if index + 1 in config.get("ple_layer_ids", []):
                self._add_ngrams(f"{layer}.ple")
            if kind == _DELTA:
                self._add_delta_net(f"{layer}.linear_attn")
            else:
                self._add_attention(f"{layer}.self_attn")
            self._add_mlp(f"{layer}.mlp")
            if "hc_count" in config:
                for module in (f"{layer}.attn_hyper_connection", f"{layer}.mlp_hyper_connection"):
                    self._add_mixer(module)
                    streams = config["hc_count"]
                    self._add_matrix(f"{module}.block_inject_weight", streams, streams * hidden, gain=6)
            else:
                self._add_norm(f"{layer}.input_layernorm", hidden)
                self._add_norm(f"{layer}.post_attention_layernorm", hidden)
        if "hc_count" in config:
            self._add_mixer("model.hyper_connection_mixer")
        else:
            self._add_norm("model.norm", hidden)

    def _add_delta_net(self, module):
        hidden, heads = self.config["hidden_size"], self.config["linear_num_value_heads"]
        channels = (2 * self.config["linear_num_key_heads"] + heads) * _HEAD
        for name, outputs in {"qkv": channels, "z": heads * _HEAD, "a": heads, "b": heads}.items():
            self._add_matrix(f"{module}.in_proj_{name}", outputs, hidden)
        self._add_matrix(f"{module}.out_proj", hidden, heads * _HEAD, gain=1.5)
        self._add(f"{module}.conv1d.weight", channels, 1, 4)
        # A state lasts for some tens of tokens. Qwen3.5's releases keep two of these in f32.
        wide = "BF16" if self.kind == "qwen4_exp" else "F32"
        self._add(f"{module}.A_log", heads, mean=-1.25, dtype=wide)
        self._add(f"{module}.dt_bias", heads, mean=-2)
        self._add(f"{module}.norm.weight", _HEAD, mean=1, scale=0.5, dtype=wide)

    def _add_attention(self, module):
        config, hidden, head = self.config, self.config["hidden_size"], self.config["head_dim"]
        q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        for name, outputs in {"q": 2 * q, "k": kv, "v": kv}.items():
            self._add_matrix(f"{module}.{name}_proj", outputs, hidden)
        self._add_matrix(f"{module}.o_proj", hidden, q, gain=4)
        for name in "qk":
            self._add_norm(f"{module}.{name}_norm", head)
        if "indexer_budget" in config:
            outputs = (config["indexer_n_heads"] + 1) * _HEAD
            self._add_matrix(f"{module}.indexer.index_qk_proj", outputs, hidden)
            for name in "qk":
                self._add_norm(f"{module}.indexer.{name}_layernorm", _HEAD)

    def _add_mlp(self, module):
        for name in mlp_modules(self.config, sparse="num_experts" in self.config):
            shape = module_shape(self.config, name)
            self._add_matrix(f"{module}.{name}", *shape, gain=1 if name.endswith("down_proj") else None)

    def _add_mixer(self, module):
        width, rank = self.config["hc_count"] * self.config["hidden_size"], self.config["hc_lowrank"]
        self._add_norm(f"{module}.hc_norm", width)
        self._add_matrix(f"{module}.input_mix_weight_down", rank, width, gain=6)
        self._add_matrix(f"{module}.input_mix_weight_up", width, rank, gain=3)

    def _add_ngrams(self, module):
        config, hidden, joined = self.config, self.config["hidden_size"], self.config["ple_embed_dim"]
        width, heads = config["hc_count"] * hidden, 2 * config["heads_per_ngram"]
        self._add_matrix(f"{module}.key_proj", width, joined)
        self._add_matrix(f"{module}.value_proj", hidden, joined, gain=4)
        for name in ("key", "query", "conv"):
            self._add_norm(f"{module}.norm_{name}", width)
        self._add(f"{module}.conv1d.weight", width, 1, 4)

        sizes = list(itertools.islice(_primes_from(config["ngram_vocab_size_base"]), heads))
        # Odd, and so small that a product with a token fits in 63 bits.
        multipliers = (words(module, 3, 4).view("<u8").ravel() >> 9 | 1).astype("<i8")
        numbers = {"layer_multipliers": multipliers, "ngram_heads_vocab_sizes": sizes}
        numbers["ngram_heads_offsets"] = np.cumsum(sizes) - sizes
        for name, values in numbers.items():
            self.tensors[f"{module}.ple_embedding.{name}"] = Stored.of("I64", values)
        rows, parts = sum(sizes) + -sum(sizes) % 128, config["split_ngram_parts"]
        for part in range(parts):
            name = f"{module}.ple_embedding.ngram_embedding.shard_{part}.weight"
            if self._blank_table:
                self.tensors[name] = Hole("BF16", rows // parts, joined // heads)
            else:
                self._add(name, rows // parts, joined // heads)


def _primes_from(least):
    return (n for n in itertools.count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def qwen3_5():
    """Tied embeddings, and sizes that are no multiple of 128."""
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    sizes = {"hidden_size": 192, "intermediate_size": 160}
    return HybridCheckpoint(
        "qwen3_5", [_DELTA, _ATTENTION, _DELTA], **heads, **sizes, tie_word_embeddings=True
    )


def qwen3_5_moe():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return HybridCheckpoint("qwen3_5_moe", [_DELTA, _DELTA, _ATTENTION], **heads, **_EXPERTS, num_experts=6)


def qwen4_exp(repeats=2, **changes):
    """Two layers of each kind, and n-grams in a later one, from shards whose names do not sort by number."""
    options = _EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "hc_count": 4, "hc_lowrank": 32}
    options |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "output_gate_type": "sigmoid"}
    options |= {"indexer_budget": 32, "indexer_compress_ratio": 4, "indexer_head_dim": _HEAD}
    options |= {"indexer_n_heads": 4, "indexer_kv_heads": 1}
    options |= {"ple_layer_ids": [3], "ple_embed_dim": 256, "ple_conv_kernel_size": 4, "ngram_size": 3}
    options |= {"heads_per_ngram": 8, "ngram_vocab_size_base": 100, "split_ngram_parts": 16}
    return HybridCheckpoint("qwen4_exp", [_DELTA, _ATTENTION] * repeats, **options | changes)


HYBRIDS = [qwen3_5, qwen3_5_moe, qwen4_exp]


def exl3_hybrid(checkpoint):
    """As exllamav3 converts one: the head is quantized too, tied or not, and small matrices are f16."""
    head = checkpoint.shape_of("lm_head")
    as_exl3(checkpoint).change(
        "", {"lm_head.weight": None} | random_module("lm_head", *head[::-1], 6, "mul1")
    )
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            checkpoint.tensors[name] = Stored.of("F16", tensor.values)
    return checkpoint


def wrapped(checkpoint):
    """As published: inside a model with a vision tower and a draft layer, which text does not need."""
    text, kind = dict(checkpoint.config), checkpoint.kind
    checkpoint.config = {key: text.pop(key) for key in ["quantization_config"] if key in text} | {
        "model_type": kind,
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text | {"mtp_num_hidden_layers": 1},
        "vision_config": _VISION | {"out_hidden_size": text["hidden_size"]},
        "image_token_id": 252,
    }
    checkpoint.tensors = {
        name.replace("model.", "model.language_model.", 1): tensor
        for name, tensor in checkpoint.tensors.items()
    }
    for name in ("model.visual.blocks.0.attn.proj", "mtp.fc", "mtp.layers.0.self_attn.q_proj"):
        checkpoint.tensors[f"{name}.weight"] = Stored.of("BF16", np.full((16, 16), np.nan))
    return checkpoint


def expected_path(make):
    return MODELS / f"{make.__name__}.expected.safetensors"


def expected_arrays(make):
    return {name: tensor.array for name, tensor in read_tensors(expected_path(make)).items()}


def short_qwen4_exp():
    return qwen4_exp(repeats=1, ple_layer_ids=[1], linear_num_key_heads=1, linear_num_value_heads=2)
