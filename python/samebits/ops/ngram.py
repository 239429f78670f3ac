"""The n-gram embedding of qwen4_exp. include/samebits/ngram.hpp gives its formulas and limits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import like, rows_like

__all__ = ["ngram_gate", "ngram_hash"]

_hash = declare("ngram_hash", writes=["out"])
_gate = declare("ngram_gate", writes=["streams", "out"])


def ngram_hash(
    contexts: Tensor,
    multipliers: Sequence[int],
    offsets: Sequence[int],
    sizes: Sequence[int],
    eos_token: int,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """Each head's row [rows, heads], for `embedding`, from int32 `contexts` [rows, N], latest first.

    There is a multiplier for each of the N tokens, and an offset and a size for each head.
    """
    out = rows_like(contexts, len(offsets), torch.int32, out)
    _hash(contexts, out, multipliers, offsets, sizes, eos_token, variant)
    return out


def ngram_gate(
    key: Tensor,
    value: Tensor,
    streams: Tensor,
    key_norm: Tensor,
    query_norm: Tensor,
    conv_norm: Tensor,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """Adds `value` [rows, D] to each of the f32 `streams` [rows, C, D], gated by its match with `key`.

    Returns what was added, normed with `conv_norm`. The norms' weights are [C, D].
    """
    out = like(key, out_dtype, out)
    _gate(key, value, streams, key_norm, query_norm, conv_norm, out, eps, variant)
    return out
