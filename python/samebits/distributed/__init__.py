"""Several ranks on torch.distributed, with the bits of one. docs/ranks.md says more."""

from typing import TYPE_CHECKING

from samebits import ops  # noqa: F401  # First, since it says what to install if PyTorch is missing.
from samebits.distributed.experts import ShardedExperts
from samebits.distributed.linear import ShardedLinear, WeightShard, shard_weight
from samebits.distributed.ranks import Ranks
from samebits.distributed.shares import HeadShare, column_shares, expert_shares, head_shares

__all__ = [
    "HeadShare",
    "Ranks",
    "ShardedExperts",
    "ShardedLinear",
    "WeightShard",
    "column_shares",
    "expert_shares",
    "from_pretrained",
    "head_shares",
    "shard_weight",
]

if TYPE_CHECKING:
    from samebits.distributed.model import from_pretrained
else:

    def __getattr__(name: str) -> object:
        """Only a whole model needs transformers."""
        if name != "from_pretrained":
            raise AttributeError(f"module 'samebits.distributed' has no attribute {name!r}")
        from samebits.distributed.model import from_pretrained

        return from_pretrained
