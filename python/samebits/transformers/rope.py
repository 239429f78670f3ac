"""The engine's RoPE table, in the place of a model's rotary embedding."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.transformers.module import Module
from samebits.transformers.padding import in_graph


def why_unsupported(config: Any, may_be_partial: bool = False) -> str:
    options = getattr(config, "rope_parameters", None) or {}
    if (kind := options.get("rope_type", "default")) not in ("default", "llama3"):
        return f"samebits has no RoPE of type {kind}"
    if options.get("partial_rotary_factor", 1) != 1 and not may_be_partial:
        return "it rotates only part of a head"
    return ""


class RopeTable(Module):
    table: Tensor

    def __init__(self, config: Any, head_size: int) -> None:
        super().__init__()
        options, scaling = config.rope_parameters, None
        if options.get("rope_type") == "llama3":
            scaling = ops.Llama3Scaling(*(options[name] for name in ops.Llama3Scaling._fields))
        positions = config.max_position_embeddings
        self._make = functools.partial(
            ops.make_rope_table, positions, head_size, options["rope_theta"], llama3=scaling
        )
        self.register_buffer("table", self._make(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """No state_dict has the table, so it must outlive `to_empty`."""
        device = fn(self.table.new_empty(0)).device
        self.table = (self._make() if self.table.is_meta else self.table).to(device)
        return self

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's position, and the table, where transformers has cosines and sines."""
        # This waits for the device. A graph cannot, and gets NaN instead.
        if not in_graph(x) and position_ids.numel() and (last := int(position_ids.max())) >= len(self.table):
            raise InvalidArgument(f"position {last} is past the model's context of {len(self.table)} tokens")
        positions = position_ids.to(x.device, torch.int32).expand(x.shape[:2])
        return positions.contiguous().view(-1), self.table

    @property
    def description(self) -> str:
        return "RoPE"
