"""RMS norms. With a `delta` they write `x`, so each is two custom ops."""

from functools import partial

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import like, quantized_like

__all__ = ["rms_norm", "rms_norm_quantize"]


_norm = declare("rms_norm", writes=["out"], types={"delta": "NoneType"})
_add_norm = declare("add_rms_norm", struct="rms_norm", writes=["x", "out"], types={"delta": "Tensor"})
_declare_quantize = partial(declare, struct="rms_norm_quantize", names={"out": "normed"}, fp8=["q"])
_quantize = _declare_quantize(
    "rms_norm_quantize", writes=["q", "scale", "normed"], types={"delta": "NoneType"}
)
_add_quantize = _declare_quantize(
    "add_rms_norm_quantize", writes=["x", "q", "scale", "normed"], types={"delta": "Tensor"}
)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    *,
    delta: Tensor | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` along rows of at most 16,384.

    `weight` is [D], or [heads, D] for `x` [tokens, heads, D]. A `delta` is first added to `x`, which is then
    f32, in place. `out` may be the delta, or `x` if there is none.
    """
    out = like(x, out_dtype, out)
    (_norm if delta is None else _add_norm)(x, weight, out, delta, eps, variant)
    return out


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    delta: Tensor | None = None,
    normed: Tensor | None = None,
    normed_dtype: torch.dtype = torch.bfloat16,
    ue8m0: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`fp8_quantize(rms_norm(x, weight, eps, normed_dtype))` in one launch. `normed` gets the norm."""
    q, scale = quantized_like(x) if out is None else out
    op = _quantize if delta is None else _add_quantize
    op(x, weight, q, scale, delta, normed, normed_dtype, eps, ue8m0, variant)
    return q, scale
