"""Each rank's columns, heads and experts, by the engine's rule. Each function lists every rank's share."""

import itertools
from dataclasses import dataclass

from samebits import _native
from samebits.errors import InvalidArgument

BLOCK = 128
"""The columns that share an FP8 scale, or an EXL3 transform."""


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise InvalidArgument(f"{name} must be at least 1, not {size}")


def _deal(items: range, hands: int) -> list[range]:
    edges = _native.share_edges(len(items), hands)
    return [range(items.start + first, items.start + end) for first, end in itertools.pairwise(edges)]


def expert_shares(experts: int, ranks: int) -> list[range]:
    """Consecutive whole experts. The first ranks take one more, and some take none if there are too few."""
    _require_positive(experts=experts, ranks=ranks)
    return _deal(range(experts), ranks)


def column_shares(outputs: int, ranks: int, block: int = BLOCK) -> list[range]:
    """Consecutive whole blocks, of which the last may be short.

    Where ranks outnumber blocks, several divide one block's columns.
    """
    _require_positive(outputs=outputs, ranks=ranks, block=block)
    blocks = range(0, outputs, block)
    if ranks <= len(blocks):
        return [
            range(outputs)[own.start * block : own.stop * block] for own in _deal(range(len(blocks)), ranks)
        ]
    return [
        columns
        for first, holders in zip(blocks, _deal(range(ranks), len(blocks)), strict=True)
        for columns in _deal(range(outputs)[first : first + block], len(holders))
    ]


@dataclass(frozen=True)
class HeadShare:
    """A rank's part of an attention layer."""

    queries: range
    """The query heads that it computes. No other rank has them."""
    kv: range
    """The KV heads that those attend to, and that it caches."""


def head_shares(heads: int, kv_heads: int, ranks: int) -> list[HeadShare]:
    """Whole KV heads with their query heads. Where ranks outnumber them, several divide one's query heads."""
    _require_positive(heads=heads, kv_heads=kv_heads, ranks=ranks)
    if heads % kv_heads:
        raise InvalidArgument(f"heads must be a multiple of kv_heads, but they are {heads} and {kv_heads}")
    group = heads // kv_heads
    return [
        HeadShare(queries, range(queries.start // group, -(-queries.stop // group)) if queries else range(0))
        for queries in column_shares(heads, ranks, group)
    ]
