"""What takes the place of a model's linear layers and experts. Attention and MLPs work on any number of
heads or columns, and stay as they are."""

from collections.abc import Sequence

from torch import Tensor

from samebits.distributed.experts import ShardedExperts
from samebits.distributed.ranks import Ranks
from samebits.errors import InvalidArgument
from samebits.transformers.experts import Experts
from samebits.transformers.linear import Linear
from samebits.transformers.module import State
from samebits.transformers.numerics import numerics_of


class LocalColumns(Linear):
    """Gives the columns that this rank goes on to work with."""

    def __init__(self, blocks: Linear, columns: slice) -> None:
        """Takes over the tensors of `blocks`, in whose output the columns lie."""
        vars(self).update(vars(blocks))
        self.columns = columns

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[..., self.columns].contiguous()


class GatheredColumns(LocalColumns):
    """Gives every rank's columns. With `input_widths`, each rank brings only its part of the input."""

    def __init__(
        self, local: LocalColumns, ranks: Ranks, widths: Sequence[int], input_widths: Sequence[int] | None
    ) -> None:
        super().__init__(local, local.columns)
        self.ranks = ranks
        self.widths = widths
        self.input_widths = input_widths

    def forward(self, x: Tensor) -> Tensor:
        if self.input_widths is not None:
            # A rank without a share has worked on a stand-in, which is dropped here.
            x = self.ranks.gather(x[..., : self.input_widths[self.ranks.rank]], self.input_widths)
        return self.ranks.gather(super().forward(x), self.widths)


class DealtExperts(Experts):
    def __init__(self, read: Experts, is_own: bool, count: int, ranks: Ranks) -> None:
        """A rank without experts reads one only to learn their format."""
        super().__init__(count, read.activation)
        self.format = read.format
        self.pieces = read.operand().pieces
        self.local = read if is_own else None
        self.ranks = ranks

    def check_state(self, state: State, prefix: str, assign: bool) -> None:
        for key in state:
            if not key.startswith(f"{prefix}local."):
                raise InvalidArgument(f"tensor {key} is a whole model's, but this rank holds only its share")

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        local = None if self.local is None else self.local.operand()
        return ShardedExperts(local, self.num_experts, self.ranks, pieces=self.pieces)(
            x.contiguous(),
            ids,
            weights,
            self.out_dtype,
            activation=self.activation,
            shared=shared,
            shared_gate=shared_gate,
            numerics=numerics_of(self),
        )
