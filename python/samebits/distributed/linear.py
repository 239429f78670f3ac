"""Linear layers that are sharded by outputs. No order depends on N, so a column has its bits in any shard."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from samebits import ops
from samebits.distributed.ranks import Ranks
from samebits.distributed.shares import BLOCK, column_shares
from samebits.errors import InvalidArgument
from samebits.ops._gradients import standing_for
from samebits.ops.weights import DenseWeight, Exl3Weight, Fp8Weight, Weight

_Typed = DenseWeight | Fp8Weight | Exl3Weight


def _typed(weight: Weight) -> _Typed:
    if not isinstance(weight, Weight):
        raise InvalidArgument(f"weight must be a tensor or a samebits weight, not {type(weight).__name__}")
    return DenseWeight(weight) if isinstance(weight, Tensor) else weight


def covering_blocks(columns: range, block: int, outputs: int) -> tuple[range, slice]:
    """The columns of the blocks that hold `columns`, and where those lie among them. It is never empty."""
    if columns.step != 1 or not 0 <= columns.start <= columns.stop <= outputs:
        raise InvalidArgument(f"columns {columns} are no range of the weight's {outputs} outputs")
    first, end = (columns.start, columns.stop) if columns else (0, 1)
    start, stop = first - first % block, min(end + -end % block, outputs)
    return range(start, stop), slice(first - start, first - start + len(columns))


@dataclass(frozen=True)
class WeightShard:
    """Some columns of a linear layer. Calling it moves no data between ranks."""

    weight: _Typed
    """For FP8 and EXL3, the whole blocks that hold them."""
    columns: slice
    """Where they lie in its output."""

    def __call__(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return ops.linear(x, self.weight, out_dtype)[..., self.columns].contiguous()

    def to(self, device: torch.device | str) -> Self:
        return replace(self, weight=self.weight.to(device))


def shard_weight(weight: Weight, columns: range, device: torch.device | str | None = None) -> WeightShard:
    """Copies what gives these columns of the output, by default on the weight's device. It reads no more."""
    whole = _typed(weight)
    blocks, inside = covering_blocks(
        columns, 1 if isinstance(whole, DenseWeight) else BLOCK, whole.out_features
    )
    view = whole.slice_outputs(blocks.start, blocks.stop)
    copies = {}
    for name, tensor in view.tensors().items():
        copy = tensor.detach().to(device or tensor.device, copy=True, memory_format=torch.contiguous_format)
        copies[name] = standing_for(copy, [tensor])
    return WeightShard(view.with_tensors(copies), inside)


class ShardedLinear:
    """Keeps this rank's share of a weight. With one `x` on every rank, a call has the bits of `linear`."""

    def __init__(self, weight: Weight, ranks: Ranks, device: torch.device | str | None = None) -> None:
        shares = column_shares(_typed(weight).out_features, ranks.size)
        self.ranks = ranks
        self.widths = [len(share) for share in shares]
        self.local = shard_weight(weight, shares[ranks.rank], device)
        """Gives this rank's columns alone."""

    def __call__(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return self.ranks.gather(self.local(x, out_dtype), self.widths)
