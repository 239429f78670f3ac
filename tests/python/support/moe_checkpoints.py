"""Tiny mixture-of-experts checkpoints, made from a seed."""

import itertools
import re

import numpy as np

from support.checkpoints import Checkpoint, Stored, module_shape, uniform
from support.exl3_checkpoints import SCHEME, padded, random_module

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
WIDTHS = {"mul1": [3, 4, 2.5, 4, 3, 5, 8, 3.5], "mcg": [3, 4, 4, 3, 5]}
_QWEN3 = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
_QWEN2 = {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"]}


def mlp_modules(config, sparse):
    if not sparse:
        return list(PROJECTIONS)
    owners = [f"experts.{expert}" for expert in range(config["num_experts"])]
    gates = ["gate"]
    if "shared_expert_intermediate_size" in config:
        owners.append("shared_expert")
        gates.append("shared_expert_gate")
    return gates + [f"{owner}.{projection}" for owner in owners for projection in PROJECTIONS]


def _seeded(dtype, sparse_layers, **options):
    checkpoint = Checkpoint("qwen3")
    config = checkpoint.config
    config |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64} | options
    del config["layer_types"], config["attention_bias"]
    hidden, embedding = config["hidden_size"], "model.embed_tokens.weight"
    values = {embedding: uniform(embedding, config["vocab_size"], hidden)}
    norms, modules = {"model.norm": hidden}, ["lm_head"]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norms |= {f"{layer}.input_layernorm": hidden, f"{layer}.post_attention_layernorm": hidden}
        modules += [f"{layer}.self_attn.{name}_proj" for name in "qkvo"]
        modules += [f"{layer}.mlp.{name}" for name in mlp_modules(config, index in sparse_layers)]
        if config["model_type"] == "qwen3_moe":
            norms |= {f"{layer}.self_attn.{name}_norm": config["head_dim"] for name in "qk"}
    for module, size in norms.items():
        values[f"{module}.weight"] = 1 + uniform(module, size) / 4
    for module in modules:
        outputs, inputs = module_shape(config, module)
        values[f"{module}.weight"] = uniform(module, outputs, inputs) * 2 / np.sqrt(inputs)
        if config["model_type"] == "qwen2_moe" and module.endswith(("q_proj", "k_proj", "v_proj")):
            values[f"{module}.bias"] = uniform(f"{module}.bias", outputs) / 2
    checkpoint.tensors = {name: Stored.of(dtype, value) for name, value in values.items()}
    return checkpoint


def qwen3_moe():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 384, "num_experts": 6, "num_experts_per_tok": 2}
    return _seeded("BF16", {0, 1}, **_QWEN3, **sizes, norm_topk_prob=True)


def ragged_moe():
    """F16, dense layers among sparse ones, weights that are not renormalized, and no round size."""
    sizes = {"hidden_size": 203, "moe_intermediate_size": 75, "num_experts": 11, "num_experts_per_tok": 3}
    layers = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    return _seeded("F16", {1, 5}, **_QWEN3, **sizes, **layers, intermediate_size=90)


def qwen2_moe(hidden_size=192):
    """A shared expert with a gate, which is wider than the dense layer."""
    sizes = {
        "hidden_size": hidden_size,
        "moe_intermediate_size": 128,
        "num_experts": 5,
        "num_experts_per_tok": 2,
    }
    sizes |= {"intermediate_size": 136, "shared_expert_intermediate_size": 320}
    return _seeded("BF16", {0, 2}, **_QWEN2, **sizes, num_hidden_layers=3, mlp_only_layers=[1])


def fused(checkpoint):
    """Stores each layer's experts as transformers 5 holds them."""
    tensors, experts = checkpoint.tensors, range(checkpoint.config["num_experts"])
    for first in list(tensors):
        if found := re.fullmatch(r"(.*\.experts)\.0\.gate_proj\.weight(.*)", first):
            module, suffix = found.groups()
            dtype = tensors[first].dtype
            gate, up, down = (
                np.stack([tensors.pop(f"{module}.{e}.{projection}.weight{suffix}").array for e in experts])
                for projection in PROJECTIONS
            )
            tensors[f"{module}.gate_up_proj{suffix}"] = Stored(dtype, np.concatenate([gate, up], 1))
            tensors[f"{module}.down_proj{suffix}"] = Stored(dtype, down)
    return checkpoint


def _random_pieces(module, inputs, outputs, shares, widths, codebook):
    tensors = {}
    for rank, share in enumerate(shares):
        sizes = (share, outputs) if module.endswith("down_proj") else (inputs, share)
        tensors |= random_module(f"{module}.rank{rank}", *sizes, next(widths), codebook)
    return tensors


def as_exl3(checkpoint, codebook="mul1", shares=None):
    """Replaces the projections with random trellises of mixed widths. `shares` cuts experts into pieces."""
    config, tensors = checkpoint.config, checkpoint.tensors
    widths = itertools.cycle(WIDTHS[codebook])
    for module in checkpoint.linears:
        outputs, inputs = tensors.pop(f"{module}.weight").array.shape
        if shares and ".experts." in module:
            tensors |= _random_pieces(module, inputs, outputs, shares, widths, codebook)
        else:
            tensors |= random_module(module, inputs, outputs, next(widths), codebook)
        if bias := tensors.get(f"{module}.bias"):
            tensors[f"{module}.bias"] = Stored.of("F16", np.pad(bias.values, (0, padded(outputs) - outputs)))
    for name in tensors:
        if name.endswith("gate.weight"):
            tensors[name] = Stored.of("F16", tensors[name].values)
    config["quantization_config"] = dict(SCHEME)
    return checkpoint


def exl3_ragged_moe():
    return as_exl3(ragged_moe())


def exl3_qwen2_moe():
    return as_exl3(qwen2_moe())


def exl3_per_rank():
    """Each expert is two pieces of unequal size, announced as in the TR3 checkpoints."""
    checkpoint = as_exl3(qwen3_moe(), "mcg", shares=(128, 256))
    tail = {"format": "exl3-trellis", "tp": 2, "moe_layers": [0, 1], "codebook": "mcg", "bits": "mixed"}
    checkpoint.config |= {"hybrid_tr3_tail": tail}
    checkpoint.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return checkpoint
