"""Tiny models of transformers' other architectures, and what a patch leaves of each."""

import copy

import torch
import transformers

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 128}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 1}
# Every expert is chosen, since a rounding that changes a choice changes the logits by much.
MIXTURE = {"num_experts": 3, "num_experts_per_tok": 3}
MIXTURE |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
ROPE = {"rotary_emb": "only with the whole model"}
DELTA_NET = {
    "linear_attn": "GatedDeltaNet",
    "conv1d": "Conv1d",
    "norm": "RMSNormGated",
    "rotary_emb": "part of",
}
GPT2 = {"ln_1": "LayerNorm", "ln_2": "LayerNorm", "ln_f": "LayerNorm", "act": "GELU"}

# The model type, its options, and part of the reason for each module that stays.
CASES = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, GPT2),
    "mistral": ("mistral", {"sliding_window": None}, {}),
    "mistral_window": ("mistral", {"sliding_window": 8}, ROPE | {"self_attn": "sliding_attention"}),
    "mixtral": ("mixtral", {"num_local_experts": 2}, ROPE),
    "gemma": ("gemma", {}, ROPE | {"embed_tokens": "ScaledWordEmbedding"}),
    "gemma2": ("gemma2", {}, ROPE | {"embed_tokens": "ScaledWordEmbedding", "self_attn": "soft-capped"}),
    "qwen3_5": ("qwen3_5_text", HYBRID, DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | MIXTURE, DELTA_NET),
    "llama_yarn": ("llama", {"rope_parameters": YARN}, {"rotary_emb": "yarn"}),
    "llama_small_heads": ("llama", {"head_dim": 32}, ROPE | {"self_attn": "head size is 32"}),
    "llama_relu": ("llama", {"hidden_act": "relu"}, ROPE | {"act_fn": "ReLU"}),
}


def tiny(model_type, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | copy.deepcopy(options))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) / (4 if parameter.ndim == 1 else 24))
    return model.eval()


def error(logits, expected):
    return float((logits.float().cpu() - expected).norm() / expected.norm())
