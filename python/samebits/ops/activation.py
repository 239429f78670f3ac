"""The activations of gated MLPs, and the gate after attention."""

from typing import Literal

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import fp8_blocks, like, quantized_like, shaped, size

__all__ = ["output_gate", "output_gate_quantize", "swiglu", "swiglu_quantize"]

Activation = Literal["swiglu", "clamped_swiglu", "gelu", "gelu_tanh", "limited_swiglu"]


_swiglu = declare("swiglu", writes=["out"])
_swiglu_quantize = declare("swiglu_quantize", writes=["q", "scale"], fp8=["q"])
_gate = declare("output_gate", writes=["out"])
_gate_quantize = declare("output_gate_quantize", writes=["q", "scale"], fp8=["q"])


def swiglu(
    gate: Tensor,
    up: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    activation: Activation = "swiglu",
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`silu(gate) * up`, or another activation. They may be halves of one tensor, and `out` either one.

    "clamped_swiglu" is gpt-oss's `g * sigmoid(alpha * g) * (u + 1)`, with g at most `limit` and u within it.
    "limited_swiglu" is `silu(g) * u` under the same limit.
    """
    out = like(gate, out_dtype, out)
    _swiglu(gate, up, out, activation, alpha, limit, variant)
    return out


def swiglu_quantize(
    gate: Tensor,
    up: Tensor,
    *,
    activation: Activation = "swiglu",
    alpha: float = 1.702,
    limit: float = 7.0,
    ue8m0: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`fp8_quantize(swiglu(gate, up))` in one launch, for bf16 or f16."""
    q, scale = quantized_like(gate) if out is None else out
    _swiglu_quantize(gate, up, q, scale, activation, alpha, limit, ue8m0, variant)
    return q, scale


def output_gate(
    attended: Tensor,
    gate: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`attended * sigmoid(gate)`, for bf16 or f16 [rows, heads, head_size]. `out` may be `attended`."""
    out = like(attended, out_dtype, out)
    _gate(attended, gate, out, variant)
    return out


def output_gate_quantize(
    attended: Tensor,
    gate: Tensor,
    *,
    ue8m0: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`fp8_quantize(output_gate(attended, gate).flatten(1))` in one launch."""
    if out is None:
        rows, width = size(attended, 0), size(attended, 1) * size(attended, 2)
        q = shaped(attended, [rows, width], torch.float8_e4m3fn)
        out = q, shaped(attended, [rows, fp8_blocks(width)], torch.float32)
    q, scale = out
    _gate_quantize(attended, gate, q, scale, ue8m0, variant)
    return q, scale
