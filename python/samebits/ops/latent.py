"""Latent attention in its absorbed form, and the indexer that makes it sparse.

A latent cache is [pages, page_size, width]: bf16 or f16 with rows of 576, or uint8 with rows of 656 for FP8
and 432 for NVFP4. include/samebits/latent_attention.hpp and token_indexer.hpp give the limits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import like, rows_like, shaped, size, sized

__all__ = [
    "RowPlaces",
    "head_gemm",
    "latent_attention",
    "latent_cache_write",
    "token_key_write",
    "token_scores",
    "token_select",
]

_LATENT_SIZE = 512

_head_gemm = declare("head_gemm", writes=["out"])
_cache_write = declare("latent_cache_write", writes=["cache", "q_out"])
_attention = declare("latent_attention", writes=["out"])
_key_write = declare("token_key_write", writes=["q", "index_cache"])
_scores = declare("token_scores", writes=["scores", "lengths"])
_select = declare("token_select", writes=["out"], names={"tokens": "out"})


class RowPlaces(NamedTuple):
    """Where each row stands. All are int32, and the last two are `paged_attention`'s."""

    positions: Tensor
    """[rows]. A negative one marks padding."""
    requests: Tensor
    """[rows]"""
    kv_indptr: Tensor
    kv_indices: Tensor


def head_gemm(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`a[:, h] @ b[h].T` for each head of `a` [rows, heads, K] and `b` [heads, N, K]."""
    out = rows_like(a, size(b, 1), out_dtype, out)
    _head_gemm(a, b, out, variant)
    return out


def latent_cache_write(
    latent: Tensor,
    weight: Tensor,
    q: Tensor,
    positions: Tensor,
    table: Tensor,
    slots: Tensor,
    cache: Tensor,
    *,
    eps: float = 1e-6,
    interleaved: bool = True,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """Norms the first 512 columns of `latent` [rows, 576], rotates the rest, and stores it in `slots`.

    It returns `q` [rows, heads, 64] rotated. With `interleaved`, neighbouring columns turn together.
    """
    out = like(q, None, out)
    _cache_write(latent, weight, q, positions, table, slots, cache, out, eps, interleaved, variant)
    return out


def latent_attention(
    q: Tensor,
    cache: Tensor,
    places: RowPlaces,
    max_kv_length: int,
    scale: float,
    tokens: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """[rows, heads, 512] from `q` [rows, heads, 576], over the tokens up to each row's own.

    With `tokens` [rows, K], a row at position t attends to its first min(K, t + 1) instead.
    """
    out = rows_like(q, _LATENT_SIZE, out_dtype, out)
    _attention(q, cache, *places, out, max_kv_length, scale, tokens, variant)
    return out


def token_key_write(
    q: Tensor,
    k: Tensor,
    weight: Tensor,
    bias: Tensor,
    positions: Tensor,
    table: Tensor,
    slots: Tensor,
    index_cache: Tensor,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
    variant: str | None = None,
) -> None:
    """Stores the LayerNorm of `k` [rows, 128], and rotates its first 64 columns and those of `q` in place."""
    _key_write(q, k, weight, bias, positions, table, slots, index_cache, eps, interleaved, variant)


def token_scores(
    q: Tensor,
    weights: Tensor,
    index_cache: Tensor,
    places: RowPlaces,
    max_kv_length: int,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """f32 scores [rows, max_kv_length], and how many of each row's count. The rest are 0, or as in `out`."""
    shape = [size(q, 0), max_kv_length]
    scores = (
        sized(q, shape, torch.float32, out) if out is not None else shaped(q, shape, torch.float32).zero_()
    )
    lengths = shaped(q, [size(q, 0)], torch.int32)
    _scores(q, weights, index_cache, *places, scores, lengths, variant)
    return scores, lengths


def token_select(
    q: Tensor,
    weights: Tensor,
    index_cache: Tensor,
    places: RowPlaces,
    max_kv_length: int,
    k: int,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """Each row's `k` best tokens by `token_scores`, ascending, and then -1."""
    out = sized(q, [size(q, 0), k], torch.int32, out)
    _select(q, weights, index_cache, *places, out, max_kv_length, variant)
    return out
