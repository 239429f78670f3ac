"""Norms and gated MLPs."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.ops.activation import Activation
from samebits.transformers.module import Module, frozen


class RmsNorm(Module):
    def __init__(self, weight: Tensor, epsilon: float, adds_one: bool = False) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self.epsilon = epsilon
        self.adds_one = adds_one

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight.float() + 1 if self.adds_one else self.weight
        return ops.rms_norm(hidden_states.contiguous(), weight, self.epsilon, self.out_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.out_dtype:  # That of the model's activations, which a cast changes.
            self.out_dtype = fn(torch.empty(0, dtype=self.out_dtype)).dtype
        return super()._apply(fn, recurse)

    @property
    def description(self) -> str:
        return "RMS norm"

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.epsilon}"


class GatedMlp(Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: Activation) -> None:
        super().__init__()
        self.gate_proj = gate
        self.up_proj = up
        self.down_proj = down
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(
            ops.swiglu(self.gate_proj(x), self.up_proj(x), activation=self.activation)
        )
        return out

    @property
    def description(self) -> str:
        return f"gated MLP ({self.activation})"
