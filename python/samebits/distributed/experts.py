"""Experts that are dealt out whole, as the engine deals them."""

import torch
from torch import Tensor

from samebits import _native, ops
from samebits.distributed.ranks import Ranks
from samebits.distributed.shares import expert_shares
from samebits.errors import InvalidArgument
from samebits.ops._gradients import bar_gradients
from samebits.ops.activation import Activation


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
        self.count = count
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
        _require_tokens(x, ids, weights, shared)
        out = x.new_empty(x.shape, dtype=out_dtype)
        own_ids = ids.new_empty(ids.shape)
        # The rows of other ranks' experts are sent too.
        routes = x.new_zeros(len(x), ids.shape[1] * self.pieces, x.shape[1], dtype=torch.float32)

        def compute_routes() -> None:
            if self.local is not None:
                ops.moe(
                    x,
                    self.local,
                    own_ids,
                    weights,
                    activation=activation,
                    alpha=alpha,
                    limit=limit,
                    captures=ops.MoeCaptures(fc2=routes),
                    numerics=numerics,
                )

        _native.deal_experts(
            self.ranks, self.count, ids, weights, out, shared, shared_gate, own_ids, routes, compute_routes
        )
        bar_gradients("moe", [out], [x, weights, shared, shared_gate, routes])
        return out
