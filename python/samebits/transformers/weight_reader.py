"""A checkpoint's weights as PyTorch's tensors and our modules. The engine's reader finds and checks them."""

import itertools
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.ops.activation import Activation
from samebits.ops.exl3 import Codebook
from samebits.transformers.experts import Exl3Experts, Experts, Projections, StackedExperts
from samebits.transformers.formats import Formats, scheme_options
from samebits.transformers.linear import Linear

_DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
    "f64": torch.float64,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}


def _read(stored: _native.StoredTensor) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=_DTYPES[stored.dtype], device="cpu")
    stored.read_into(tensor.view(-1).view(torch.uint8))
    return tensor


class WeightReader:
    def __init__(
        self, checkpoint: _native.Checkpoint, config: PreTrainedConfig, quant: str | None, embeddings: str
    ) -> None:
        """`embeddings` is the module whose dtype the activations take."""
        self.checkpoint = checkpoint
        self.formats = Formats.of(config, quant)
        self.matrices = _native.MatrixReader(
            checkpoint, scheme_options(config), embeddings, quant is not None
        )
        self.dtype = _DTYPES[self.matrices.dtype]

    def tensor(self, name: str, like: Tensor) -> Tensor:
        """On the CPU. Floats have the dtype that the engine keeps a vector in."""
        stored = self.checkpoint.take(name, like.shape, like.is_floating_point())
        if like.is_floating_point():
            return self._vector(stored)
        if _DTYPES[stored.dtype] != like.dtype:
            raise InvalidArgument(f"tensor {name} is {stored.dtype}, but must be {like.dtype}")
        return _read(stored)

    def linear(self, stored: _native.StoredMatrix, path: str, device: torch.device) -> Linear:
        """It is quantized if that was asked for."""
        layer = self._on_cpu(stored).to(device)
        if self.formats.quantizes_module(path):
            layer.quantize(self.formats.ue8m0)
        return layer

    def experts(
        self,
        module: str,
        count: int,
        hidden: int,
        intermediate: int,
        device: torch.device,
        activation: Activation = "swiglu",
        chosen: range | None = None,
    ) -> Experts:
        """The `chosen` experts of a layer, or all, on the device. The others' tensors are never read."""
        chosen = range(count) if chosen is None else chosen
        stored = self.matrices.experts(module, count, hidden, intermediate, chosen.start, len(chosen))
        if stored[0][0].format == "exl3":
            pieces = (list(map(self._on_cpu, piece)) for piece in stored)
            by_expert = [list(itertools.islice(pieces, len(stored) // len(chosen))) for _ in chosen]
            return Exl3Experts(module, by_expert, activation).to(device)
        experts: Iterable[Projections] = (
            [self.linear(matrix, module, device) for matrix in expert] for expert in stored
        )
        return StackedExperts.gather(module, experts, len(chosen), device, activation)

    def _vector(self, stored: _native.StoredTensor) -> Tensor:
        return _read(stored).to(_DTYPES[self.matrices.vector_dtype(stored)])

    def _on_cpu(self, stored: _native.StoredMatrix) -> Linear:
        parts = stored.parts
        if stored.format == "exl3":
            trellis, suh, svh = (_read(parts[name]) for name in ("trellis", "suh", "svh"))
            bias = _read(parts["bias"]) if "bias" in parts else None
            return Linear.exl3(
                trellis, suh, svh, cast(Codebook, stored.codebook), bias, stored.inputs, stored.outputs
            )
        bias = self._vector(parts["bias"]) if "bias" in parts else None
        if stored.format == "fp8":
            return Linear.fp8(_read(parts["weight"]), _read(parts["scale"]), bias, self.formats.ue8m0)
        return Linear.plain(_read(parts["weight"]).to(self.dtype), bias)
