"""Rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits import _native
from samebits.ops._op import declare
from samebits.ops._outputs import like

__all__ = ["Llama3Scaling", "YarnScaling", "make_rope_table", "rope", "rope_cache_write"]

_rope = declare("rope", writes=["q_out", "k_out"])
_rope_cache_write = declare("rope_cache_write", writes=["q", "k_cache", "v_cache"])


class Llama3Scaling(NamedTuple):
    """The "llama3" `rope_type` of a transformers config."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class YarnScaling(NamedTuple):
    """The "yarn" `rope_type` of a transformers config."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float = 0.0
    """It multiplies the table. Zero means 1 + 0.1 ln(factor)."""


def make_rope_table(
    positions: int,
    rotary_size: int,
    theta: float = 10000.0,
    *,
    llama3: Llama3Scaling | None = None,
    yarn: YarnScaling | None = None,
    device: torch.device | str | int = "cpu",
) -> Tensor:
    """An f32 table [positions, rotary_size] of each position's cosines, then its sines, made on the host."""
    scalings = *(llama3 or [None] * 4), *(yarn or [None] * 5)
    return _native.make_rope_table(positions, rotary_size, theta, *scalings).to(device)


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    table: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`q` and `k` [tokens, heads, head_size], with columns i and i + rotary_size / 2 rotated as a pair.

    `positions` [tokens] are int32; a negative one leaves its row as it is. `out=(q, k)` works in place.
    """
    q_out, k_out = (None, None) if out is None else out
    q_out, k_out = like(q, out_dtype, q_out), like(k, out_dtype, k_out)
    _rope(q, k, positions, table, q_out, k_out, variant)
    return q_out, k_out


def rope_cache_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    table: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    variant: str | None = None,
) -> None:
    """In one launch: `rms_norm` of the heads that have a norm, `rope`, and `cache_write`.

    `q` is updated in place. The finished keys go only to the cache.
    """
    _rope_cache_write(q, k, v, positions, table, slots, k_cache, v_cache, q_norm, k_norm, eps, variant)
