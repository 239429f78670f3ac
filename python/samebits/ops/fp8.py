"""Block FP8: e4m3 values, with an f32 scale for each 1 x 128 activations or 128 x 128 weights."""

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import fp8_blocks, given, like, quantized_like, rows_like, shaped, size

__all__ = ["fp8_gemm", "fp8_grouped_gemm", "fp8_masked_gemm", "fp8_quantize", "fp8_quantize_weight"]


_quantize = declare("fp8_quantize", writes=["q", "scale"], fp8=["q"])
_quantize_weight = declare("fp8_quantize_weight", writes=["q", "scale"], fp8=["q"])
_gemm = declare("fp8_gemm", writes=["out"], fp8=["a", "b"])
_grouped = declare("fp8_grouped_gemm", writes=["out"], fp8=["a", "b"])
_masked = declare("fp8_masked_gemm", writes=["out"], fp8=["a", "b"])


def fp8_quantize(
    x: Tensor, ue8m0: bool = False, *, out: tuple[Tensor, Tensor] | None = None, variant: str | None = None
) -> tuple[Tensor, Tensor]:
    """Values [..., K] and scales [..., ceil(K / 128)] for `x`. With `ue8m0`, scales are powers of two."""
    q, scale = quantized_like(x) if out is None else out
    _quantize(x, q, scale, ue8m0, variant)
    return q, scale


def fp8_quantize_weight(
    weight: Tensor,
    ue8m0: bool = False,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Values [N, K] and scales [ceil(N / 128), ceil(K / 128)] for `weight`."""
    if out is None:
        grid = [fp8_blocks(size(weight, 0)), fp8_blocks(size(weight, 1))]
        out = like(weight, torch.float8_e4m3fn), shaped(weight, grid, torch.float32)
    q, scale = out
    _quantize_weight(weight, q, scale, ue8m0, variant)
    return q, scale


def fp8_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    constant_weights: bool = False,
    variant: str | None = None,
) -> Tensor:
    """`(a * a_scale) (b * b_scale)^T + bias`, for `a` [..., K] and `b` [N, K]. It is f32 by default.

    `constant_weights` promises that no unfinished work on the stream writes `b` or `b_scale`. The kernel then
    loads them while the kernel before it still runs, which is faster at few rows.
    """
    out = rows_like(a, size(b, 0), out_dtype or torch.float32) if out is None else given(out, out_dtype)
    _gemm(a, a_scale, b, b_scale, out, bias, constant_weights, variant)
    return out


def _zeros_unless_given(a: Tensor, b: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
    return rows_like(a, size(b, 1), dtype or torch.float32).zero_() if out is None else given(out, dtype)


def fp8_grouped_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    group_ids: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`fp8_gemm` of each row of `a` [M, K] with the matrix of `b` [G, N, K] that `group_ids` [M] gives it.

    A row whose id is outside [0, G) is zero, or is left alone in `out`, which spares a launch.
    """
    out = _zeros_unless_given(a, b, out_dtype, out)
    _grouped(a, a_scale, b, b_scale, group_ids, out, variant)
    return out


def fp8_masked_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    counts: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    expected_rows: int = 0,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`fp8_gemm` of the first `counts[g]` rows of `a` [G, M, K] with `b` [G, N, K], for each group g.

    The other rows are zero, or are left alone in `out`. `expected_rows`, a typical count, only guides
    dispatch.
    """
    out = _zeros_unless_given(a, b, out_dtype, out)
    _masked(a, a_scale, b, b_scale, counts, out, expected_rows, variant)
    return out
