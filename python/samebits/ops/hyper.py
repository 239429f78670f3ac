"""Hyper-connections: a residual of four f32 streams [rows, 4, H]. With N a row's normed streams, joined:

    low = silu(down N / 4)
    out = the mean over c of sigmoid(up low)_c * N_c
    injection = 2 sigmoid(inject N / 4)

include/samebits/hyper_connections.hpp gives the limits.
"""

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import like, shaped, size

__all__ = ["hyper_gates", "hyper_inject", "hyper_mean", "hyper_mix"]


_inject = declare("hyper_inject", writes=["streams"])
_mix = declare("hyper_mix", writes=["out", "next_injection"], types={"y": "NoneType"})
_inject_mix = declare(
    "hyper_inject_mix", struct="hyper_mix", writes=["streams", "out", "next_injection"], types={"y": "Tensor"}
)
_gates = declare("hyper_gates", writes=["low", "injection"])
_mean = declare("hyper_mean", writes=["out"])


def hyper_inject(
    streams: Tensor, y: Tensor, injection: Tensor | None = None, *, variant: str | None = None
) -> None:
    """In place, `streams[:, c] += injection[:, c] * y`; or without an injection, `streams[:, c] = y`."""
    _inject(streams, y, injection, variant)


def hyper_mix(
    streams: Tensor,
    norm_weight: Tensor,
    down: Tensor,
    up: Tensor,
    inject: Tensor | None = None,
    *,
    y: Tensor | None = None,
    injection: Tensor | None = None,
    eps: float = 1e-6,
    constant_weights: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A sublayer's input [rows, H], by default in the weights' dtype; with `inject` also its injection.

    `norm_weight` is [4, H]; `down` [R, 4 H], `up` [4 H, R] and `inject` [4, 4 H] are bf16 or f16. With `y`
    and `injection` it first does `hyper_inject`. `constant_weights` is as for `fp8_gemm`.
    """
    rows = size(streams, 0)
    out = shaped(down, [rows, size(streams, 2)], out_dtype, out)
    next_injection = None if inject is None else shaped(streams, [rows, 4], torch.float32)
    op = _mix if y is None else _inject_mix
    op(
        streams,
        norm_weight,
        down,
        up,
        out,
        y,
        injection,
        inject,
        next_injection,
        eps,
        constant_weights,
        variant,
    )
    return out, next_injection


def hyper_gates(
    down_sums: Tensor,
    inject_sums: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`silu(down_sums / 4)` and `2 sigmoid(inject_sums / 4)`: a step of a mix whose weights are quantized."""
    out = like(down_sums, out_dtype, out)
    injection = None if inject_sums is None else like(inject_sums, torch.float32)
    _gates(down_sums, out, inject_sums, injection, variant)
    return out, injection


def hyper_mean(
    logits: Tensor,
    normed: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """The mean over c of `sigmoid(logits[:, c]) * normed[:, c]`: the last step of such a mix."""
    out = shaped(normed, [size(normed, 0), size(normed, 2)], out_dtype, out)
    _mean(logits, normed, out, variant)
    return out
