"""Writes tests/data/deltanet: what the delta net of transformers gives between its projections."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

TOKENS, KEY_HEADS, HEADS, SIZE = 6, 2, 4, 128
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE


def main() -> None:
    torch.manual_seed(0)
    shapes = {
        "qkv": (TOKENS, CHANNELS),
        "z": (TOKENS, HEADS * SIZE),
        "a": (TOKENS, HEADS),
        "b": (TOKENS, HEADS),
        "conv_weight": (CHANNELS, 4),
        "a_log": (HEADS,),
        "dt_bias": (HEADS,),
        "norm_weight": (SIZE,),
    }
    stored = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    x = {name: value.float() for name, value in stored.items()}

    mixed = qwen.causal_conv1d_fn(x["qkv"].T[None], x["conv_weight"], None, activation="silu")
    q, k, v = mixed.mT.reshape(1, TOKENS, -1, SIZE).split([KEY_HEADS, KEY_HEADS, HEADS], dim=2)
    q, k = (heads.repeat_interleave(HEADS // KEY_HEADS, dim=2) for heads in (q, k))
    decay = -x["a_log"].exp() * torch.nn.functional.softplus(x["a"] + x["dt_bias"])
    read, _ = qwen.torch_recurrent_gated_delta_rule(
        q, k, v, decay[None], x["b"].sigmoid()[None], use_qk_l2norm_in_kernel=True
    )
    norm = qwen.Qwen3_5RMSNormGated(SIZE)
    norm.weight.data = x["norm_weight"]
    stored["out"] = norm(read.reshape(-1, SIZE), x["z"].reshape(-1, SIZE)).detach().reshape(TOKENS, -1)
    save_file(stored, Path(__file__).parents[1] / "data/deltanet/qwen3_5.safetensors")


if __name__ == "__main__":
    main()
