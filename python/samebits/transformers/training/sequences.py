"""Where a pass's sequences lie among its tokens, for the layers that mix tokens."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.ops._gradients import NoGradient
from samebits.transformers.inputs import live_tokens, prepare_inputs
from samebits.transformers.packing import Packing
from samebits.transformers.training.autograd import Formula, Gradients, differentiate
from samebits.transformers.versions import cache_in

KEYWORD = "samebits_sequences"

_WIDTH_UNIT = 64  # cuDNN builds a plan for each shape that it meets.


class Requests(NamedTuple):
    """The tokens without their padding, as the ops take them. All are on the device."""

    order: Tensor  # [tokens]: the live ones, then the padding.
    places: Tensor  # The inverse of order.
    starts: Tensor  # [sequences + 1] i32
    owners: Tensor  # [tokens]: the sequence of each, in that order.
    offsets: Tensor  # [tokens] i32: its place in that sequence.


class Sequences:
    """All layers of a pass share it. It reads the mask on the host once, and only if something asks."""

    def __init__(self, mask: Any, tokens: Tensor, past: int | Tensor) -> None:
        self.batch, self.width = tokens.shape[:2]
        self.is_packed = isinstance(mask, Packing)
        self._device = tokens.device
        self._past = past.clone() if isinstance(past, Tensor) else past  # A static cache counts in place.
        self._starts = mask.starts if self.is_packed else None
        self._mask = (
            mask.live if self.is_packed else None if mask is None else live_tokens(mask, tokens, past)
        )

    @cached_property
    def _live(self) -> Tensor:
        if self._mask is None:
            return torch.ones(self.batch, self.width, dtype=torch.bool, device="cpu")
        return self._mask.cpu()

    @cached_property
    def lengths(self) -> list[int]:
        """Of each row, or of each packed sequence."""
        if self._starts is None:
            return self._live.sum(1).tolist()
        return torch.bincount(self._starts[self._live].cumsum(0) - 1).tolist()

    @cached_property
    def _order(self) -> Tensor:
        return (~self._live).flatten().to(torch.uint8).argsort(stable=True)

    @cached_property
    def _edges(self) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.lengths)], device="cpu")

    @cached_property
    def requests(self) -> Requests:
        rows = torch.arange(len(self._order), device="cpu")
        owners = torch.bucketize(rows, self._edges[1:-1], right=True)
        offsets = rows - self._edges[owners]
        arrays = self._order, self._order.argsort(), self._edges.int(), owners, offsets.int()
        return Requests(*(array.to(self._device) for array in arrays))

    @cached_property
    def _groups(self) -> list[Tensor]:
        """Each is [sequences, width]: their tokens, then the count of all tokens as a mark for padding.

        A group's lengths are within a factor of two, so one long sequence does not widen many short ones.
        """
        by_size = defaultdict(list)
        for index, length in enumerate(self.lengths):
            if length:
                by_size[((length - 1) // _WIDTH_UNIT).bit_length()].append(index)
        groups, count = [], len(self._order)
        for members in by_size.values():
            longest = max(self.lengths[index] for index in members)
            columns = torch.arange(longest + -longest % _WIDTH_UNIT, device="cpu")
            places, ends = self._edges[members, None] + columns, self._edges[1:][members, None]
            tokens = torch.where(places < ends, self._order[places.clamp(max=count - 1)], count)
            groups.append(tokens.to(self._device))
        return groups

    def differentiate(
        self,
        formula: Formula,
        per_token: int,
        gradient: Tensor,
        inputs: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> Gradients:
        """For a causal `formula` of [sequences, width, ...], which padding on the right cannot change.

        `gradient` and the first `per_token` inputs are [tokens, ...]. The other inputs are weights.
        """
        if self._past:
            raise NoGradient("samebits has no gradient for a pass that continues a cache")
        rows, weights = inputs[:per_token], inputs[per_token:]
        if self.lengths == [self.width] * self.batch:
            gradient, *whole = (torch.unflatten(x, 0, (self.batch, self.width)) for x in (gradient, *rows))
            found = differentiate(formula, gradient, [*whole, *weights], needed)
            return [x if x is None else x.flatten(0, 1) for x in found[:per_token]] + [*found[per_token:]]

        count = len(gradient)  # The padding's gradients go to one more row.
        totals = [x.new_zeros(count + 1, *x.shape[1:]) for x in rows]
        totals += [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        for group in self._groups:
            tokens = group.flatten()
            sources = tokens.clamp(max=count - 1)
            own, *parts = (
                torch.unflatten(x.index_select(0, sources), 0, group.shape) for x in (gradient, *rows)
            )
            own.flatten(2).masked_fill_(group[..., None] == count, 0)
            for index, part in enumerate(differentiate(formula, own, [*parts, *weights], needed)):
                if part is not None and index < per_token:
                    totals[index].index_copy_(0, tokens, part.flatten(0, 1))
                elif part is not None:
                    totals[index] += part
        return [total[:count] for total in totals[:per_token]] + totals[per_token:]


def prepare_trainable_inputs(
    decoder: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A hook before the forward pass. A decoder hands keywords that it does not know to its layers."""
    args, keywords = prepare_inputs(decoder, args, keywords, packs_recurrent=True)
    tokens = keywords.get("input_ids")
    if keywords.get("inputs_embeds") is not None:
        tokens = keywords["inputs_embeds"] = keywords["inputs_embeds"].float()
    if tokens is not None and tokens.ndim > 1:
        cache = cache_in(keywords)
        past = 0 if cache is None else cache.get_seq_length()
        keywords[KEYWORD] = Sequences(keywords.get("attention_mask"), tokens, past)
    return args, keywords
