"""The recurrent layers of Qwen's hybrid models, whose heads have 128 values.

Request i owns the rows from `qo_indptr[i]`, whose `positions` are consecutive, and keeps its state in slot
`states[i]`. No slot needs clearing. include/samebits/deltanet.hpp gives the limits, and the rules for drafts.
"""

from typing import Literal

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import like

__all__ = [
    "causal_conv",
    "conv_history_shape",
    "delta_history_shape",
    "delta_matrices_shape",
    "gated_delta_net",
    "gated_norm",
]

_HEAD_SIZE = 128
_CONV_TAPS = 4
_CHUNK = 16


_conv = declare("causal_conv", writes=["history", "out"])
_norm = declare("gated_norm", writes=["out", "q", "scale"], fp8=["q"])
_net = declare(
    "gated_delta_net", writes=["matrices", "history", "out", "q", "scale"], fp8=["q"], versioned=True
)


def conv_history_shape(
    slots: int, channels: int, dilation: int = 1, max_drafts: int = 0
) -> tuple[int, int, int]:
    """The shape of `causal_conv`'s history, with which the last `max_drafts` tokens can be taken back."""
    return slots, (_CONV_TAPS - 1) * dilation + max_drafts, channels


def delta_matrices_shape(slots: int, value_heads: int) -> tuple[int, int, int, int]:
    """The shape of `gated_delta_net`'s matrices."""
    return slots, value_heads, _HEAD_SIZE, _HEAD_SIZE


def delta_history_shape(
    slots: int, key_heads: int, value_heads: int, max_drafts: int = 0
) -> tuple[int, int, int]:
    """The shape of `gated_delta_net`'s history."""
    width = (2 * key_heads + value_heads) * _HEAD_SIZE + (2 * value_heads + 7) // 8 * 8
    return conv_history_shape(slots, width, 1, max_drafts + _CHUNK - 1)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    qo_indptr: Tensor,
    positions: Tensor,
    states: Tensor,
    history: Tensor,
    *,
    dilation: int = 1,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """The silu of a causal convolution of `x` [rows, channels] with `weight` [channels, 4].

    It updates `history`, which has the dtype of `x`. With `accumulate` the result is added to `out`.
    """
    add = accumulate and out is not None
    out = like(x, out_dtype, out)
    _conv(x, weight, qo_indptr, positions, states, history, out, dilation, add, variant)
    return out


def gated_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    *,
    gate: Literal["silu", "sigmoid"] = "silu",
    quantized: tuple[Tensor, Tensor] | None = None,
    normed_dtype: torch.dtype = torch.bfloat16,
    ue8m0: bool = False,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`rms_norm(x, weight) * gate(z)` for each head of `x` and `z` [rows, heads * 128].

    `quantized`, a pair of values and scales, is filled with `fp8_quantize` of the result in `normed_dtype`.
    """
    out = like(x, out_dtype, out)
    q, scale = (None, None) if quantized is None else quantized
    _norm(x, z, weight, out, q, scale, normed_dtype, ue8m0, gate, eps, variant)
    return out


def gated_delta_net(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    qo_indptr: Tensor,
    positions: Tensor,
    states: Tensor,
    settled_before: Tensor,
    settled_after: Tensor,
    matrices: Tensor,
    history: Tensor,
    *,
    eps: float = 1e-6,
    gate: Literal["silu", "sigmoid"] = "silu",
    quantized: tuple[Tensor, Tensor] | None = None,
    normed_dtype: torch.dtype = torch.bfloat16,
    ue8m0: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
    numerics: int | None = None,
) -> Tensor:
    """A delta-net layer between its projections: `causal_conv`, the gated delta rule, and `gated_norm`.

    `qkv` is [rows, (2 Hk + Hv) * 128], `z` and the result [rows, Hv * 128], and `a` and `b` [rows, Hv]. It
    updates f32 `matrices`, and `history` in the dtype of `qkv`. Without drafts, a request's `settled_before`
    is its first position, and its `settled_after` one past its last. `numerics` is the numerics version, by
    default the newest. A slot must keep to one, and a sequence to the same dtypes of inputs and results.
    """
    out = like(z, out_dtype, out)
    q, scale = (None, None) if quantized is None else quantized
    _net(
        qkv, z, a, b, conv_weight, a_log, dt_bias, norm_weight, qo_indptr, positions, states,
        settled_before, settled_after, matrices, history,
        out, q, scale, normed_dtype, ue8m0, gate, eps, variant, numerics,
    )  # fmt: skip
    return out
