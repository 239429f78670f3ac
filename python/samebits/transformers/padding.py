"""Turns transformers' padding mask into what paged attention needs, once for each forward pass.

Attention's order depends on where a key lies in its sequence's list, so padding cannot just be masked: it has
to be taken out.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import causal_mask_function

from samebits.errors import InvalidArgument
from samebits.transformers.packing import Packing

_PAGE_UNIT = 64
# They say how to build a tensor for a mask, not what it masks.
_WITHOUT_EFFECT = {"allow_is_causal_skip", "config", "dtype", "use_vmap"}


class _Prepared:
    """With a static cache, generate() makes the mask itself. Models pass a 4-D one on as it is."""

    ndim: ClassVar[int] = 4

    def contiguous(self) -> Self:
        return self  # Releases 5.18 to 5.23 ask for it.


@dataclass(frozen=True)
class Layout(_Prepared):
    """Where a batch's tokens lie, and the pages that they are gathered into."""

    keys: int  # Columns of the cache, padding included.
    key_rows: Tensor  # Broadcasts to key_columns.
    key_columns: Tensor  # [pages, page size]: a sequence's columns in order, then any others.
    live_queries: Tensor  # [batch, queries]
    query_order: Tensor | None  # [batch * queries]: the tokens, then the padding. None if there is none.
    query_places: Tensor | None  # The inverse of query_order.
    query_starts: Tensor  # [sequences + 1] i32
    page_starts: Tensor  # [sequences + 1] i32
    pages: Tensor  # [pages] i32
    last_page_lengths: Tensor  # [sequences] i32
    longest: int  # No sequence has more keys.


@dataclass(frozen=True)
class OtherMask(_Prepared):
    """Attention refuses it. That cannot be done sooner, since some models make masks that no layer uses."""

    kind: str = "sliding windows, gaps in position_ids without a mask, or other masks"


def in_graph(tensor: Tensor) -> bool:
    """Whether a pass is being compiled or captured, and so cannot read the device."""
    return torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def require_covering(mask: Tensor, batch: int, past: int | Tensor, queries: int) -> None:
    # A static cache keeps its length on the device.
    needed = queries + (past if isinstance(past, int) else 0)
    if mask.ndim != 2 or mask.shape[0] != batch or mask.shape[1] < needed:
        raise InvalidArgument(
            f"attention_mask has shape {list(mask.shape)}, but must be [{batch}, {needed}]: "
            "a column for each cached and new token"
        )


def make_layout(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: object = causal_mask_function,
    attention_mask: Tensor | Packing | Layout | OtherMask | None = None,
    device: torch.device | str = "cpu",
    **options: object,
) -> Layout | OtherMask:
    """The mask function for AttentionMaskInterface. It never waits for the device."""
    if mask_function is not causal_mask_function or kv_offset != 0:
        return OtherMask()
    if isinstance(attention_mask, Layout | OtherMask):
        return attention_mask
    for name, value in options.items():
        if value is not None and value is not False and name not in _WITHOUT_EFFECT:
            return OtherMask(f"the mask's {name}")
    if isinstance(attention_mask, Packing):
        return _packed_layout(attention_mask, kv_length, device)

    columns = torch.arange(kv_length + -kv_length % _PAGE_UNIT, device=device)
    live = (columns < q_offset + q_length).expand(batch_size, -1)
    page_starts = torch.arange(batch_size + 1, dtype=torch.int32, device=device)
    if attention_mask is None:
        key_columns, order, places = columns.expand(batch_size, -1), None, None
        live_queries = live[:, columns[:q_length] + q_offset]
        query_starts = page_starts * q_length
    else:
        require_covering(attention_mask, batch_size, q_offset, q_length)
        live = live & pad(attention_mask, (0, len(columns) - attention_mask.shape[1]))
        key_columns = _true_first(live)
        live_queries = live[:, columns[:q_length] + q_offset]
        order = _true_first(live_queries.flatten())
        places = order.argsort()
        query_starts = pad(live_queries.sum(1).cumsum(0), (1, 0)).int()
    return Layout(  # Each sequence is one page.
        keys=kv_length,
        key_rows=page_starts[:-1, None],
        key_columns=key_columns.clamp(max=kv_length - 1),
        live_queries=live_queries,
        query_order=order,
        query_places=places,
        query_starts=query_starts,
        page_starts=page_starts,
        pages=page_starts[:-1],
        last_page_lengths=live.sum(1).int(),
        longest=kv_length,
    )


def _packed_layout(packing: Packing, keys: int, device: torch.device | str) -> Layout:
    """Short pages, so that one long sequence does not widen all the others."""
    live, width = packing.live.flatten(), packing.shape[1]
    order, count = _true_first(live), int(live.sum())
    query_starts = pad(packing.starts.flatten()[live].nonzero().flatten(), (0, 1), value=count)
    lengths = query_starts.diff()
    page_counts = -(-lengths // _PAGE_UNIT)
    page_starts = pad(page_counts.cumsum(0), (1, 0))
    owners = torch.repeat_interleave(page_counts)
    pages = torch.arange(len(owners), device="cpu")
    firsts = query_starts[owners] + (pages - page_starts[owners]) * _PAGE_UNIT
    tokens = order[(firsts[:, None] + torch.arange(_PAGE_UNIT, device="cpu")).clamp(max=count - 1)].to(device)
    return Layout(
        keys=keys,
        key_rows=tokens // width,
        key_columns=tokens % width,
        live_queries=packing.live.to(device),
        query_order=order.to(device),
        query_places=order.argsort().to(device),
        query_starts=query_starts.to(device, torch.int32),
        page_starts=page_starts.to(device, torch.int32),
        pages=pages.to(device, torch.int32),
        last_page_lengths=((lengths - 1) % _PAGE_UNIT + 1).to(device, torch.int32),
        longest=int(lengths.max()),
    )


def _true_first(flags: Tensor) -> Tensor:
    return (~flags).to(torch.uint8).argsort(dim=-1, stable=True)
