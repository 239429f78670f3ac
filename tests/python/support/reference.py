"""A decoder in float64, for checkpoints that have no recorded logits."""

import numpy as np

from support.checkpoints import spread


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def _frequencies(rope, size):
    plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    if rope["rope_type"] != "llama3":
        return plain
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    kept = np.clip(
        (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
    )
    return plain * (kept + (1 - kept) / rope["factor"])


def reference_logits(checkpoint, tokens, margins=None):
    """For each sparse layer, `margins` gets the lead of each token's last chosen router logit."""
    config, size = checkpoint.config, checkpoint.config["head_dim"]
    weights = {name: tensor.values for name, tensor in checkpoint.tensors.items()}
    angles = np.outer(np.arange(len(tokens)), _frequencies(config["rope_parameters"], size))[:, None]
    future = np.triu(np.full((len(tokens), len(tokens)), -np.inf), 1)

    def linear(x, module):
        weight, scales = weights[f"{module}.weight"], weights.get(f"{module}.weight_scale_inv")
        if scales is not None:
            weight = weight * spread(scales, weight.shape)
        return x @ weight.T + weights.get(f"{module}.bias", 0)

    def norm(x, module):
        if f"{module}.weight" not in weights:
            return x
        return (
            x
            / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
            * weights[f"{module}.weight"]
        )

    def rotate(x):
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    def attention(x, module):
        q, k, v = (linear(x, f"{module}.{n}_proj").reshape(len(x), -1, size) for n in "qkv")
        q, k = rotate(norm(q, f"{module}.q_norm")), rotate(norm(k, f"{module}.k_norm"))
        k, v = (heads.repeat(q.shape[1] // heads.shape[1], 1) for heads in (k, v))
        scores = np.exp(np.einsum("thd,shd->hts", q, k) / np.sqrt(size) + future)
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v)
        return linear(mixed.reshape(len(x), -1), f"{module}.o_proj")

    def mlp(x, module):
        gate = linear(x, f"{module}.gate_proj")
        return linear(gate / (1 + np.exp(-gate)) * linear(x, f"{module}.up_proj"), f"{module}.down_proj")

    def feed_forward(x, module):
        if f"{module}.gate.weight" not in weights:
            return mlp(x, module)
        logits, k = linear(x, f"{module}.gate"), config["num_experts_per_tok"]
        ranked = -np.sort(-logits)
        if margins is not None:
            margins.append(ranked[:, k - 1] - ranked[:, k])
        chosen = np.exp(logits) * (logits >= ranked[:, k - 1 : k])
        shares = chosen / (chosen if config.get("norm_topk_prob") else np.exp(logits)).sum(1, keepdims=True)
        total = sum(share[:, None] * mlp(x, f"{module}.experts.{e}") for e, share in enumerate(shares.T))
        if config["model_type"] == "qwen2_moe":
            total += mlp(x, f"{module}.shared_expert") / (
                1 + np.exp(-linear(x, f"{module}.shared_expert_gate"))
            )
        return total

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x = x + feed_forward(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")


def typical_error(got, wanted):
    """Of the median row, since other weights may choose another expert or block in a few."""
    return np.median(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1))
