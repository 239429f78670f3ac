"""A linear layer in any format. Its tensors have the names that they have in a checkpoint."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

from samebits import ops
from samebits.ops.exl3 import Codebook
from samebits.transformers.module import Module, frozen

CODEBOOK_MARKERS: dict[Codebook, int] = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


class Linear(Module):
    format: Literal["16-bit", "FP8", "EXL3"]
    bias: Tensor | None
    weight: Tensor
    weight_scale_inv: Tensor
    ue8m0: bool
    trellis: Tensor
    suh: Tensor
    svh: Tensor
    codebook: Codebook

    def __init__(self, inputs: int, outputs: int) -> None:
        """Use `plain`, `fp8` or `exl3`. They share the tensors that they are given."""
        super().__init__()
        self.in_features = inputs
        self.out_features = outputs

    @classmethod
    def plain(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        layer = cls(weight.shape[1], weight.shape[0])
        layer.format = "16-bit"
        layer.weight = frozen(weight)
        layer.register_parameter("bias", None if bias is None else frozen(bias))
        return layer

    @classmethod
    def fp8(cls, weight: Tensor, scale: Tensor, bias: Tensor | None = None, ue8m0: bool = False) -> Self:
        layer = cls.plain(weight, bias)
        layer._hold_fp8(weight, scale, ue8m0)
        return layer

    @classmethod
    def exl3(
        cls,
        trellis: Tensor,
        suh: Tensor,
        svh: Tensor,
        codebook: Codebook,
        bias: Tensor | None,
        inputs: int,
        outputs: int,
    ) -> Self:
        """The tensors are padded, and the two sizes need not be."""
        layer = cls(inputs, outputs)
        layer.format = "EXL3"
        layer.codebook = codebook
        for name, tensor in {"trellis": trellis, "suh": suh, "svh": svh, "bias": bias}.items():
            layer.register_buffer(name, tensor)
        if codebook in CODEBOOK_MARKERS:
            marker = torch.tensor(CODEBOOK_MARKERS[codebook] - 2**32, dtype=torch.int32, device=suh.device)
            layer.register_buffer(codebook, marker)
        layer._input_exponent = ops.exl3_input_exponent(suh)
        return layer

    def quantize(self, ue8m0: bool = False) -> None:
        """From 16 bits to FP8, in place. A layer in another format stays as it is."""
        if self.format == "16-bit":
            self._hold_fp8(*ops.fp8_quantize_weight(self._matrix(), ue8m0), ue8m0)

    def _hold_fp8(self, weight: Tensor, scale: Tensor, ue8m0: bool) -> None:
        del self.weight
        self.format = "FP8"
        self.ue8m0 = ue8m0
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale_inv", scale)

    def _matrix(self) -> Tensor:
        return self.weight

    def operand(self) -> ops.DenseWeight | ops.Fp8Weight | ops.Exl3Weight:
        """Made for each call, since PyTorch has many ways to swap a module's tensors."""
        if self.format == "16-bit":
            return ops.DenseWeight(self._matrix(), self.bias)
        if self.format == "FP8":
            return ops.Fp8Weight(self.weight, self.weight_scale_inv, self.bias, ue8m0=self.ue8m0)
        return ops.Exl3Weight(
            self.trellis,
            self.suh,
            self.svh,
            self.codebook,
            self.bias,
            out_features=self.out_features,
            input_exponent=self._input_exponent,
        )

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x.contiguous(), self.operand(), self.out_dtype)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        if self.format == "EXL3":
            self._input_exponent = ops.exl3_input_exponent(self.suh)

    @property
    def description(self) -> str:
        return f"{self.format} linear"

    def extra_repr(self) -> str:
        return f"{self.format}, in_features={self.in_features}, out_features={self.out_features}"


class TransposedLinear(Linear):
    """For GPT-2's Conv1D. Its 16-bit weight keeps the shape [inputs, outputs], with the strides exchanged."""

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> Self:
        layer = cls.plain(weight.detach().t().contiguous(), bias)
        layer.weight = frozen(layer.weight.detach().t())
        return layer

    def _matrix(self) -> Tensor:
        return self.weight.t().contiguous()
