"""Carries the engine's collectives over torch.distributed, as bytes, which no backend can round."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.ops._gradients import bar_gradients

_MOST_ROW_BYTES = 1 << 24  # That _native joins at once.


class Ranks:
    """A process group, by default the world. Every rank must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if not dist.is_initialized():
            raise InvalidArgument(
                "there is no process group: call torch.distributed.init_process_group first"
            )
        self.group = group
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise InvalidArgument("this process is not in the group")
        self.size = dist.get_world_size(group)
        self.bytes_received = 0
        """From other ranks, so far."""
        self._backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model works in the same group.

    def carrier(self, device: torch.device) -> torch.device:
        """Where a device's data must lie to be sent."""
        backend = self._backends.get(device.type)
        if backend is None and "cpu" not in self._backends:
            raise InvalidArgument(f"the process group has no backend for tensors on {device.type}: use gloo")
        return torch.device("cpu") if backend in (None, "gloo") else device

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins the ranks' parts along the last axis, on every rank. Rank r's has widths[r] columns."""
        if len(widths) != self.size or part.ndim == 0 or part.shape[-1] != widths[self.rank]:
            raise InvalidArgument(
                f"rank {self.rank} of {self.size} cannot gather a part of shape {list(part.shape)} "
                f"into widths {list(widths)}"
            )
        step = _MOST_ROW_BYTES // (self.size * part.itemsize)
        if max(widths) > step:
            rounds = []
            for first in range(0, max(widths), step):
                cuts = [min(max(width - first, 0), step) for width in widths]
                rounds.append(torch.split(self.gather(part[..., first : first + step], cuts), cuts, -1))
            return torch.cat([piece for pieces in zip(*rounds, strict=True) for piece in pieces], -1)
        whole = part.new_empty(*part.shape[:-1], sum(widths))
        whole.narrow(-1, sum(widths[: self.rank]), widths[self.rank]).copy_(part.detach())
        if whole.numel():
            matrix = whole.view(math.prod(part.shape[:-1]), -1).view(torch.uint8)
            _native.join_columns(self, matrix, [width * part.itemsize for width in widths])
        bar_gradients("exchange between ranks", [whole], [part])
        return whole

    # _native calls these two, with bytes that have an equal part for each rank.
    def _all_gather(self, parts: Tensor) -> None:
        carried = parts.to(self.carrier(parts.device))
        dist.all_gather_into_tensor(carried, carried.chunk(self.size)[self.rank].clone(), self.group)
        self._receive(parts, carried)

    def _all_to_all(self, sent: Tensor, received: Tensor) -> None:
        place = self.carrier(sent.device)
        carried = received if received.device == place else torch.empty_like(received, device=place)
        dist.all_to_all_single(carried, sent.to(place), None, None, self.group)
        self._receive(received, carried)

    def _receive(self, parts: Tensor, carried: Tensor) -> None:
        if carried is not parts:
            parts.copy_(carried)
        self.bytes_received += len(parts) - len(parts) // self.size
