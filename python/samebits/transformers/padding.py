"""Turns transformers' padding mask into what paged attention needs, once for each forward pass.

Attention's order depends on where a key lies in its sequence's list, so padding cannot just be masked: it has
to be taken out.
"""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from samebits.errors import InvalidArgument

_PAGE_UNIT = 64


@dataclass(frozen=True)
class Layout:
    """Where a padded batch's tokens lie. Each sequence gets one page."""

    keys: int  # Columns of the cache, padding included.
    key_columns: Tensor  # [batch, page size]: a sequence's columns in order, then any others.
    query_order: Tensor | None  # [batch * queries]: the tokens, then the padding. None if there is none.
    query_places: Tensor | None  # The inverse of query_order.
    query_starts: Tensor  # [batch + 1] i32
    page_starts: Tensor  # [batch + 1] i32
    lengths: Tensor  # [batch] i32

    # With a static cache, generate() makes the mask itself. Models pass a 4-D one on as it is.
    ndim: ClassVar[int] = 4


class OtherMask:
    """Attention refuses it. That cannot be done sooner, since some models make masks that no layer uses."""

    ndim = Layout.ndim


def _require_covering(mask: Tensor, batch: int, past: int | Tensor, queries: int) -> None:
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
    attention_mask: Tensor | Layout | OtherMask | None = None,
    device: torch.device | str = "cpu",
    **_: object,
) -> Layout | OtherMask:
    """The mask function for AttentionMaskInterface. It never waits for the device."""
    if mask_function is not causal_mask_function or kv_offset != 0:
        return OtherMask()
    if isinstance(attention_mask, Layout | OtherMask):
        return attention_mask

    columns = torch.arange(kv_length + -kv_length % _PAGE_UNIT, device=device)
    live = (columns < q_offset + q_length).expand(batch_size, -1)
    page_starts = torch.arange(batch_size + 1, dtype=torch.int32, device=device)
    if attention_mask is None:
        key_columns, order, places = columns.expand(batch_size, -1), None, None
        query_starts = page_starts * q_length
    else:
        _require_covering(attention_mask, batch_size, q_offset, q_length)
        live = live & torch.nn.functional.pad(attention_mask, (0, len(columns) - attention_mask.shape[1]))
        key_columns = _true_first(live)
        live_queries = live[:, columns[:q_length] + q_offset]
        order = _true_first(live_queries.flatten())
        places = order.argsort()
        query_starts = torch.nn.functional.pad(live_queries.sum(1).cumsum(0), (1, 0)).int()
    return Layout(
        keys=kv_length,
        key_columns=key_columns.clamp(max=kv_length - 1),
        query_order=order,
        query_places=places,
        query_starts=query_starts,
        page_starts=page_starts,
        lengths=live.sum(1).int(),
    )


def _true_first(flags: Tensor) -> Tensor:
    return (~flags).to(torch.uint8).argsort(dim=-1, stable=True)


def _positions(mask: Tensor, tokens: Tensor, cache: Any) -> Tensor:
    past = 0 if cache is None else cache.get_seq_length()
    _require_covering(mask, tokens.shape[0], past, tokens.shape[1])
    counts = (mask != 0).to(tokens.device).cumsum(1)
    return (counts[:, torch.arange(tokens.shape[1], device=tokens.device) + past] - 1).clamp(min=0)


def prepare_inputs(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A hook before a decoder's forward pass. Left to itself, a decoder counts padding as positions."""
    if args:
        kwargs = dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False)) | kwargs
    if kwargs.get("output_attentions") or decoder.config.output_attentions:
        raise InvalidArgument("output_attentions is not supported: samebits never stores attention's weights")
    mask: Any = kwargs.get("attention_mask")
    ids = kwargs.get("input_ids")
    tokens = kwargs.get("inputs_embeds") if ids is None else ids
    # Other kinds of positions need not start at zero.
    counts_from_zero = hasattr(decoder, "rotary_emb") or hasattr(decoder, "wpe")
    is_padding = isinstance(mask, Tensor) and mask.ndim == 2
    if is_padding and counts_from_zero and tokens is not None and kwargs.get("position_ids") is None:
        kwargs["position_ids"] = _positions(mask, tokens, kwargs.get("past_key_values"))
    return (), kwargs
