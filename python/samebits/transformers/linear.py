"""A linear layer in any format. Its tensors have the names that they have in a checkpoint."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.ops.exl3 import Codebook
from samebits.transformers.module import Module, State, assigns, check_tensor, frozen, is_unquantized

CODEBOOK_MARKERS: dict[Codebook, int] = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
SCALE_NAMES = ("weight_scale_inv", "scale", "weight_scale")
# In any format, these are the matrix.
_MATRIX_NAMES = ("weight", *SCALE_NAMES, "trellis", "suh", "svh", "su", "sv", *CODEBOOK_MARKERS)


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

    def _oriented(self, weight: Tensor) -> Tensor:
        """Between [outputs, inputs] and the shape that a 16-bit weight has in a state_dict."""
        return weight

    def _quantizes(self, state: State, prefix: str) -> bool:
        return self.format == "FP8" and is_unquantized(state.get(f"{prefix}weight"))

    def check_state(self, state: State, prefix: str, assign: bool) -> None:
        held = {name: t for name, t in (self._parameters | self._buffers).items() if t is not None}
        if self._quantizes(state, prefix):
            del held["weight_scale_inv"]
            form = self.weight.new_empty((), dtype=self.model_dtype).expand(self.weight.shape)
            held["weight"] = self._oriented(form)
        given = [name for name in _MATRIX_NAMES if prefix + name in state]
        needed = [name for name in _MATRIX_NAMES if name in held]
        if given and given != needed:
            raise InvalidArgument(
                f"{prefix}{{{', '.join(given)}}} cannot be loaded: the {self.format} layer takes "
                f"{' with '.join(needed)}{' alone' if len(needed) == 1 else ''}"
            )
        for name, tensor in held.items():
            if (key := prefix + name) in state:
                check_tensor(key, state[key], tensor, assign, casts=name not in ("suh", "svh"))
        for name, marker in CODEBOOK_MARKERS.items():
            if name in given and int(state[prefix + name]) % 2**32 != marker:
                raise InvalidArgument(f"tensor {prefix}{name} must hold {marker:#x}")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any) -> None:
        self.check_state(state_dict, prefix, assigns(metadata))
        if self._quantizes(state_dict, prefix):
            weight = state_dict[f"{prefix}weight"].detach().to(self.weight.device, self.model_dtype)
            values, scale = ops.fp8_quantize_weight(self._oriented(weight).contiguous(), self.ue8m0)
            state_dict = state_dict | {f"{prefix}weight": values, f"{prefix}weight_scale_inv": scale}
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)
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

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.t()
