"""Embeddings, linear layers, norms and gated MLPs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.transformers.training.autograd import Gradients, with_backward, with_formula
from samebits.transformers.training.module import Trainable


class Embedding(Trainable, nn.Embedding):
    """It starts the residual stream, which is f32."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids).to(self.dtype).float()

    @property
    def description(self) -> str:
        return "embedding"


def linear_gradients(gradient: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
    """16-bit products. The gradient passes straight through any quantization."""
    x, weight, *bias = inputs
    rows = gradient.reshape(-1, len(weight)).to(x.dtype)
    return (
        (rows @ weight.to(x.dtype)).view(x.shape) if needed[0] else None,
        rows.T @ x.reshape(-1, x.shape[-1]) if needed[1] else None,
        *([rows.sum(0, dtype=torch.float32)] if bias else []),
    )


class Linear(Trainable):
    in_features: int
    out_features: int
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        bias = [] if self._parameters.get("bias") is None else [self.vector("bias")]
        return with_backward(self._multiply, linear_gradients, x.contiguous(), self.weight, *bias)

    def _multiply(self, x: Tensor, master: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = master.to(self.dtype).contiguous()
        return ops.linear(
            x, ops.Fp8Weight.quantize(weight) if self.fp8 else weight, self.out_dtype, bias=bias
        )

    @property
    def description(self) -> str:
        return f"{self.format} linear"

    def extra_repr(self) -> str:
        return f"{self.format}, in_features={self.weight.shape[1]}, out_features={self.weight.shape[0]}"


class RmsNorm(Trainable):
    """Llama's."""

    weight: Tensor
    variance_epsilon: float
    reads_residual = False

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.reads_residual and hidden_states.dtype != torch.float32:
            raise InvalidArgument(
                f"the residual stream was cast to {hidden_states.dtype}, but must stay f32: "
                "give FSDP's MixedPrecisionPolicy cast_forward_inputs=False and no output_dtype"
            )
        return with_formula(self._normalize, self._formula, hidden_states.contiguous(), self._scale())

    @property
    def epsilon(self) -> float:
        return self.variance_epsilon

    def _scale(self) -> Tensor:
        return self.vector("weight")

    def _normalize(self, x: Tensor, scale: Tensor) -> Tensor:
        return ops.rms_norm(x, scale, self.epsilon, self.dtype)

    def _formula(self, x: Tensor, scale: Tensor) -> Tensor:
        # PyTorch fuses it only if the two have one dtype.
        return nn.functional.rms_norm(x, scale.shape, scale.to(x.dtype), self.epsilon)

    @property
    def description(self) -> str:
        return "RMS norm"

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.epsilon}"


class ZeroCenteredRmsNorm(RmsNorm):
    """Qwen3.5's, whose weight counts from 1."""

    eps: float

    @property
    def epsilon(self) -> float:
        return self.eps

    def _scale(self) -> Tensor:
        return self.vector("weight").float() + 1


def swiglu_gradients(gradient: Tensor, inputs: Sequence[Tensor], _needed: object = ()) -> list[Tensor]:
    gate, up = inputs
    # That of `up` is silu(gate) * gradient, which the op gives in one pass.
    return [torch.ops.aten.silu_backward(gradient * up, gate), ops.swiglu(gate, gradient.contiguous())]


class GatedMlp(Trainable):
    gate_proj: Any
    up_proj: Any
    down_proj: Any

    def forward(self, x: Tensor) -> Tensor:
        activated = with_backward(ops.swiglu, swiglu_gradients, self.gate_proj(x), self.up_proj(x))
        out: Tensor = self.down_proj(activated)
        return out

    @property
    def description(self) -> str:
        return "gated MLP (swiglu)"
