"""Finds the sequences in rows that hold several, end to end."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits.errors import InvalidArgument

BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
_LAUNCH_SIZES = ("max_length_q", "max_length_k")


@dataclass(frozen=True)
class Packing:
    """It takes the place of the attention mask. Both tensors are [batch, tokens], on the host."""

    live: Tensor
    starts: Tensor  # The first token of each sequence.

    ndim: ClassVar[int] = 4  # Models pass a 4-D mask on as it is.

    @property
    def shape(self) -> torch.Size:
        return self.live.shape

    @property
    def several_in_a_row(self) -> bool:
        return bool((self.starts.sum(1) > 1).any())

    def positions(self) -> Tensor:
        counts = self.live.cumsum(1)
        return (counts - torch.where(self.starts, counts, 1).cummax(1).values).clamp(min=0)


def _steps(values: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's difference from the live one before it, and whether there are such a two."""
    columns = torch.arange(live.shape[1], device=live.device)
    before = pad(torch.where(live, columns, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    values = values.to(live.device).expand(live.shape)
    return values - values.gather(1, before.clamp(min=0)), live & (before >= 0)


def restarts(positions: Tensor, live: Tensor) -> Tensor:
    """Where a position does not rise. A gap is no restart: it may stand for padding."""
    steps, follows = _steps(positions, live)
    return follows & (steps <= 0)


def require_per_token(name: str, values: Any, live: Tensor) -> None:
    batch, tokens = live.shape
    if not isinstance(values, Tensor) or list(values.shape) not in ([batch, tokens], [1, tokens]):
        raise InvalidArgument(f"{name} must be a tensor of shape [{batch}, {tokens}]")


def _stated_starts(name: str, values: Any, live: Tensor, firsts: Tensor) -> Tensor:
    if name == "seq_idx":
        require_per_token(name, values, live)
        steps, follows = _steps(values, live)
        return firsts | (follows & (steps != 0))
    edges, count = torch.as_tensor(values).cpu(), int(live.sum())
    is_list = edges.ndim == 1 and len(edges) > 1 and edges.dtype in (torch.int32, torch.int64)
    if not is_list or edges[0] != 0 or edges[-1] != count or (edges.diff() < 0).any():
        raise InvalidArgument(f"{name} must be integers that rise from 0 to the number of tokens, {count}")
    starts = torch.zeros_like(live)
    starts[live] = torch.isin(torch.arange(count, device="cpu"), edges)
    if (firsts & ~starts).any():
        raise InvalidArgument(f"{name} has a sequence that runs from one row into the next")
    return starts


def take_packing(keywords: dict[str, Any], positions: Tensor | None, live: Tensor) -> Packing:
    """Removes the keywords that describe it. It reads them, and the positions, on the host."""
    live = live.cpu()
    firsts = live & (live.cumsum(1) == 1)
    implied = firsts if positions is None else firsts | restarts(positions, live)
    given = {name: keywords.pop(name, None) for name in (*BOUNDARIES, *_LAUNCH_SIZES)}
    stated = {
        name: _stated_starts(name, given[name], live, firsts)
        for name in BOUNDARIES
        if given[name] is not None
    }
    first, starts = next(iter(stated.items()), ("", implied))
    for name, others in stated.items():
        if not torch.equal(starts, others):
            raise InvalidArgument(f"{first} and {name} must describe the same sequences")
    if (implied & ~starts).any():
        raise InvalidArgument(f"position_ids start again inside a sequence of {first}")
    return Packing(live, starts)
