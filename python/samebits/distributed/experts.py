"""Experts that are dealt out whole.

A route's row is computed where its expert lives. It is cut by columns, and each rank gets one cut of every
row, which it adds in the one-rank order. So a row moves once, however many ranks there are.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits import ops
from samebits.distributed.ranks import Ranks
from samebits.distributed.shares import expert_shares
from samebits.errors import InvalidArgument
from samebits.ops._gradients import bar_gradients
from samebits.ops.activation import Activation

_VECTOR = 8  # moe_combine's widths are multiples of this.


def _require_tokens(x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None) -> None:
    """A rank without routes runs no op that would refuse them."""
    if x.ndim != 2 or ids.ndim != 2 or len(ids) != len(x) or weights.shape != ids.shape:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, ids, weights))
        raise InvalidArgument(f"x, ids and weights must be [T, H], [T, k] and [T, k], not {shapes}")
    if ids.dtype != torch.int32 or weights.dtype != torch.float32:
        raise InvalidArgument(
            f"ids and weights must be int32 and float32, not {ids.dtype} and {weights.dtype}"
        )
    if shared is not None and shared.shape != x.shape:
        raise InvalidArgument(f"shared must have shape {list(x.shape)}, not {list(shared.shape)}")


def _columns(rows: Tensor, cut: range) -> Tensor:
    """With zeros past the end of the rows."""
    part = rows[..., cut.start : cut.stop]
    return part if part.shape[-1] == len(cut) else pad(part, (0, len(cut) - part.shape[-1]))


class ShardedExperts:
    """A layer of `count` experts, of which `local` are this rank's: `expert_shares(count, size)[rank]`.

    A rank whose share is empty passes None, and the others' `pieces`. With the same arguments on every rank,
    a call has the bits of `moe`.
    """

    def __init__(self, local: ops.Experts | None, count: int, ranks: Ranks, *, pieces: int = 1) -> None:
        self.shares = expert_shares(count, ranks.size)
        given, needed = 0 if local is None else local.count, len(self.shares[ranks.rank])
        if given != needed:
            raise InvalidArgument(f"rank {ranks.rank} must hold {needed} of the {count} experts, not {given}")
        self.local = local
        self.ranks = ranks
        self.pieces = pieces if local is None else local.pieces

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        out_dtype: torch.dtype | None = None,
        *,
        activation: Activation = "swiglu",
        alpha: float = 1.702,
        limit: float = 7.0,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
        numerics: int | None = None,
    ) -> Tensor:
        """It reads `ids` on the host, since the sizes of the messages follow from them."""
        _require_tokens(x, ids, weights, shared)
        rank, hidden = self.ranks.rank, x.shape[1]
        slots = self._slots_by_rank(ids)
        fc2 = x.new_empty(len(x), ids.shape[1] * self.pieces, hidden, dtype=torch.float32)
        bar_gradients("moe", [fc2], [x])  # Also on a rank without experts.
        if self.local is not None:
            share = self.shares[rank]
            own_ids = torch.where(ids >= share.start, ids - share.start, -1)
            captures = ops.MoeCaptures(fc2=fc2)
            ops.moe(
                x,
                self.local,
                own_ids,
                weights,
                activation=activation,
                alpha=alpha,
                limit=limit,
                captures=captures,
                numerics=numerics,
            )
        own_rows = fc2.flatten(0, 1)[slots[rank].to(x.device)]

        vectors = expert_shares(-(-hidden // _VECTOR), self.ranks.size)
        cuts = [range(share.start * _VECTOR, share.stop * _VECTOR) for share in vectors]
        cut = cuts[rank]
        routes = self.ranks.exchange(
            [_columns(own_rows, other) for other in cuts], [len(theirs) * len(cut) for theirs in slots]
        )

        arrived = torch.cat(slots)
        rows = torch.full(fc2.shape[:2], -1, dtype=torch.int32, device="cpu")
        rows.view(-1)[arrived] = torch.arange(len(arrived), dtype=torch.int32, device="cpu")
        sums = ops.moe_combine(
            routes.view(len(arrived), len(cut)),
            rows.to(x.device),
            weights.repeat_interleave(self.pieces, 1),
            out_dtype or x.dtype,
            shared=None if shared is None else _columns(shared, cut),
            shared_gate=shared_gate,
        )
        return self.ranks.gather(sums, [len(other) for other in cuts])[:, :hidden].contiguous()

    def _slots_by_rank(self, ids: Tensor) -> list[Tensor]:
        """For each rank, the flat indices of the slots that its experts fill."""
        experts = ids.cpu().repeat_interleave(self.pieces, 1).flatten()
        return [((experts >= own.start) & (experts < own.stop)).nonzero().flatten() for own in self.shares]
