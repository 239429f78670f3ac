"""Attention in which each row has its own list of cache slots, and the making of such lists.

Caches are as for `paged_attention`. include/samebits/sparse_attention.hpp and token_lists.hpp give the
limits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits import _native
from samebits.ops._op import declare
from samebits.ops._outputs import like, shaped, size, sized

__all__ = [
    "PageTable",
    "attention_segment_start",
    "attention_segments",
    "expand_blocks",
    "merge_partials",
    "resolve_slots",
    "sparse_attention",
    "sparse_partials",
]


_attention = declare("sparse_attention", writes=["out"], versioned=True)
_partials = declare("sparse_partials", writes=["weights", "values"], versioned=True)
_merge = declare("merge_partials", writes=["out"])
_expand = declare("expand_blocks", writes=["out", "counts"], names={"list": "out"}, types={"ratio": "int"})
_resolve = declare("resolve_slots", writes=["out"], names={"slots": "out"})


class PageTable(NamedTuple):
    """Where tokens lie in a cache of `pages` pages. The indices are `paged_attention`'s."""

    requests: Tensor
    """[rows] int32: whose tokens each row lists."""
    kv_indptr: Tensor
    kv_indices: Tensor
    page_size: int
    pages: int


def sparse_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    counts: Tensor | None = None,
    *,
    scale: float | None = None,
    gate: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
    numerics: int | None = None,
) -> Tensor:
    """Attention of each row of `q` over its list in `slots` [rows, width], times any `sigmoid(gate)`.

    A slot of -1, and the places from `counts[row]` on, are holes. Listing tokens 0 to t gives the bits of
    `paged_attention` in the same version of `numerics`.
    """
    out = like(q, out_dtype, out)
    _attention(q, k_cache, v_cache, slots, counts, scale, out, gate, variant, numerics)
    return out


def attention_segments(width: int, head_size: int) -> int:
    """How many segments a list of `width` places has."""
    return _native.attention_segments(width, head_size)


def attention_segment_start(segment: int, head_size: int) -> int:
    """The place in a list where `segment` begins."""
    return _native.attention_segment_start(segment, head_size)


def sparse_partials(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    counts: Tensor | None = None,
    *,
    segments: int,
    first_segment: int = 0,
    scale: float | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
    numerics: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The first half of `sparse_attention`, over some of the lists' segments.

    Returns f32 weights [rows, heads, segments, 2] and values [rows, heads, segments, head_size].
    """
    weights, values = (None, None) if out is None else out
    leading = [size(q, 0), size(q, 1), segments]
    weights = sized(q, [*leading, 2], torch.float32, weights)
    values = sized(q, [*leading, size(q, 2)], torch.float32, values)
    _partials(q, k_cache, v_cache, slots, counts, scale, weights, values, first_segment, variant, numerics)
    return weights, values


def merge_partials(
    weights: Tensor,
    values: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    gate: Tensor | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """The second half: all segments of `sparse_partials`, in order, give the bits of `sparse_attention`."""
    out = shaped(values, [size(values, 0), size(values, 1), size(values, 3)], out_dtype, out)
    _merge(weights, values, out, gate, variant)
    return out


def expand_blocks(
    blocks: Tensor,
    positions: Tensor,
    ratio: int = 4,
    *,
    table: PageTable | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's tokens: those of its `blocks` [rows, K] of `ratio`, and the tail up to its position.

    Returns int32 lists [rows, (K + 1) * ratio - 1], filled up with -1, and their counts [rows]. With a
    `table` the lists hold slots, as after `resolve_slots`.
    """
    lists, counts = (None, None) if out is None else out
    rows = size(blocks, 0)
    lists = shaped(blocks, [rows, (size(blocks, 1) + 1) * ratio - 1], torch.int32, lists)
    counts = shaped(blocks, [rows], torch.int32, counts)
    _expand(blocks, positions, lists, counts, ratio, *([None] * 5 if table is None else table), variant)
    return lists, counts


def resolve_slots(
    tokens: Tensor, table: PageTable, *, out: Tensor | None = None, variant: str | None = None
) -> Tensor:
    """The cache slot of each of `tokens` [rows, width], or -1 where it has none."""
    out = like(tokens, torch.int32, out)
    _resolve(tokens, out, *table, variant)
    return out
