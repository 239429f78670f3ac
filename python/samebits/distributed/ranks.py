"""The only code that talks to other ranks. It moves bytes, so no backend can round anything."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.errors import InvalidArgument
from samebits.ops._gradients import bar_gradients


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _typed(received: Tensor, parts: Sequence[Tensor]) -> Tensor:
    result = received.to(parts[0].device).view(parts[0].dtype).detach()
    bar_gradients("exchange between ranks", [result], parts)
    return result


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

    def exchange(self, parts: Sequence[Tensor], incoming: Sequence[int]) -> Tensor:
        """Sends parts[r] to rank r, and returns the incoming[r] elements from each, flat, in rank order."""
        like = parts[0]
        sent = torch.cat([_bytes_of(part) for part in parts]).to(self.carrier(like.device))
        sizes = [count * like.itemsize for count in incoming]
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, [part.nbytes for part in parts], self.group)
        self.bytes_received += sum(sizes) - sizes[self.rank]
        return _typed(received, parts)

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins the ranks' parts along the last axis, on every rank. Rank r's has widths[r] columns."""
        if len(widths) != self.size or part.ndim == 0 or part.shape[-1] != widths[self.rank]:
            raise InvalidArgument(
                f"rank {self.rank} of {self.size} cannot gather a part of shape {list(part.shape)} "
                f"into widths {list(widths)}"
            )
        *batch, _ = part.shape
        counts = [math.prod(batch) * width for width in widths]
        if not any(counts):
            return part.new_empty(*batch, sum(widths))
        flat = (
            self._gather_equal(part) if len(set(widths)) == 1 else self.exchange([part] * self.size, counts)
        )
        pieces = zip(torch.split(flat, counts), widths, strict=True)
        return torch.cat([piece.view(*batch, width) for piece, width in pieces], -1)

    def _gather_equal(self, part: Tensor) -> Tensor:
        sent = _bytes_of(part).to(self.carrier(part.device))
        received = sent.new_empty(self.size * len(sent))
        dist.all_gather_into_tensor(received, sent, self.group)
        self.bytes_received += len(received) - len(sent)
        return _typed(received, [part])
