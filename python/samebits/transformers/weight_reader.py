"""One module's weights from a checkpoint. Its format follows from the tensors that are stored."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.ops.activation import Activation
from samebits.ops.exl3 import Codebook
from samebits.transformers.checkpoint import Checkpoint
from samebits.transformers.experts import PROJECTIONS, Exl3Experts, Experts, Projections, StackedExperts
from samebits.transformers.formats import BLOCK, FLOAT_TYPES, Formats, blocks
from samebits.transformers.linear import CODEBOOK_MARKERS, SCALE_NAMES, Linear

_SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu)
_TILE = 16


def _padded(size: int) -> int:
    return blocks(size) * BLOCK


class WeightReader:
    def __init__(self, checkpoint: Checkpoint, formats: Formats, dtype: torch.dtype) -> None:
        """`dtype` is that of the activations."""
        self.checkpoint = checkpoint
        self.formats = formats
        self.dtype = dtype

    def linear(self, module: str, inputs: int, outputs: int, has_bias: bool = False) -> Linear:
        """Its tensors may be views of the mapped files, which `placed` copies."""
        if self._is_exl3(module):
            return self._exl3(module, inputs, outputs, has_bias)
        name, shape = f"{module}.weight", (outputs, inputs)
        if self.formats.exl3:
            # The converter writes plain matrices in f16, and may pad them.
            if self.checkpoint.peek(name).shape != shape:
                shape = (_padded(outputs), _padded(inputs))
            dtypes = FLOAT_TYPES if self.dtype == torch.bfloat16 else [self.dtype, torch.float32]
            weight, scale = self.checkpoint.take(name, shape, dtypes)[:outputs, :inputs].to(self.dtype), None
        else:
            weight, scale = self._matrix(name, shape, [f"{module}.{scale}" for scale in SCALE_NAMES])
        bias = self.checkpoint.take(f"{module}.bias", shape[:1], FLOAT_TYPES)[:outputs] if has_bias else None
        return self._plain_or_fp8(weight, scale, bias)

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
        firsts = [f"{module}.0.gate_proj", f"{module}.0.gate_proj.rank0"]
        if any(map(self._is_exl3, firsts)):
            pieces = [list(self._pieces(f"{module}.{i}", hidden, intermediate)) for i in chosen]
            return Exl3Experts(module, pieces, activation).to(device)
        experts: Iterable[Projections]
        if f"{module}.gate_up_proj" in self.checkpoint:
            experts = self._fused(module, count, hidden, intermediate, chosen)
        else:
            experts = (self._expert(f"{module}.{i}", hidden, intermediate) for i in chosen)
        if self.formats.quantizes_module(module):
            experts = ([self.placed(layer, module, device) for layer in expert] for expert in experts)
        return StackedExperts.gather(module, experts, len(chosen), device, activation)

    def placed(self, layer: Linear, path: str, device: torch.device) -> Linear:
        """Gives the layer its own memory on the device, and quantizes it if that was asked for."""
        layer._apply(lambda tensor: tensor.to(device, copy=True, memory_format=torch.contiguous_format))
        if self.formats.quantizes_module(path):
            layer.quantize(self.formats.ue8m0)
        return layer

    def _plain_or_fp8(self, weight: Tensor, scale: Tensor | None, bias: Tensor | None = None) -> Linear:
        return (
            Linear.plain(weight, bias)
            if scale is None
            else Linear.fp8(weight, scale, bias, self.formats.ue8m0)
        )

    def _matrix(self, name: str, shape: tuple[int, ...], scales: list[str]) -> tuple[Tensor, Tensor | None]:
        weight = self.checkpoint.take(name, shape, [self.dtype, torch.float32, torch.float8_e4m3fn])
        scale = next((scale for scale in scales if scale in self.checkpoint), None)
        if weight.dtype != torch.float8_e4m3fn:
            if scale:
                raise InvalidArgument(f"tensor {scale} is a scale, but the weight beside it is not e4m3")
            return weight.to(self.dtype), None
        if not scale:
            raise InvalidArgument(f"tensor {name} is e4m3, but has no {scales[0]} beside it")
        grid = (*shape[:-2], blocks(shape[-2]), blocks(shape[-1]))
        return weight, self.checkpoint.take(scale, grid, _SCALE_TYPES).float()

    def _expert(self, expert: str, hidden: int, width: int, piece: str = "") -> Projections:
        shapes = [(hidden, width), (hidden, width), (width, hidden)]
        return [
            self.linear(f"{expert}.{name}{piece}", *shape)
            for name, shape in zip(PROJECTIONS, shapes, strict=True)
        ]

    def _fused(
        self, module: str, count: int, hidden: int, width: int, chosen: range
    ) -> Iterator[Projections]:
        first, second = f"{module}.gate_up_proj", f"{module}.down_proj"
        gate_up, scales = self._matrix(first, (count, 2 * width, hidden), [f"{first}_scale_inv"])
        down, down_scales = self._matrix(second, (count, hidden, width), [f"{second}_scale_inv"])
        if scales is not None and width % BLOCK:
            raise InvalidArgument(
                f"tensor {first} has a block of scales that spans gate and up, "
                f"as {width} is no multiple of {BLOCK}"
            )
        halves = (None, None) if scales is None else scales.chunk(2, 1)
        stacks = [*zip(gate_up.chunk(2, 1), halves, strict=True), (down, down_scales)]
        for i in chosen:
            yield [
                self._plain_or_fp8(weight[i], None if scale is None else scale[i]) for weight, scale in stacks
            ]

    def _pieces(self, expert: str, hidden: int, intermediate: int) -> Iterator[Projections]:
        if not self._is_exl3(f"{expert}.gate_proj.rank0"):
            yield self._expert(expert, hidden, intermediate)
            return
        rank, remaining = 0, _padded(intermediate)
        while remaining:
            name = f"{expert}.gate_proj.rank{rank}.trellis"
            trellis = self.checkpoint.peek(name)
            width = trellis.shape[1] * _TILE if trellis.ndim == 3 else 0
            if not 0 < width <= remaining or width % BLOCK:
                raise InvalidArgument(
                    f"tensor {name} has shape {list(trellis.shape)}, "
                    f"but must cover whole blocks of {BLOCK} of the {remaining} outputs that remain"
                )
            yield self._expert(expert, hidden, width, f".rank{rank}")
            rank, remaining = rank + 1, remaining - width

    def _is_exl3(self, module: str) -> bool:
        found = f"{module}.trellis" in self.checkpoint
        if found and not self.formats.exl3:
            raise InvalidArgument(
                f"tensor {module}.trellis is EXL3, but config.json's quant_method is not exl3"
            )
        return found

    def _exl3(self, module: str, inputs: int, outputs: int, has_bias: bool) -> Linear:
        k, n = _padded(inputs), _padded(outputs)
        codebook, name = self._codebook(module), f"{module}.trellis"
        words = self.checkpoint.peek(name).shape[-1:]
        widths = [*range(16, 129, 16), *([24, 40, 56] if codebook == "mul1" else [])]
        if not words or words[0] not in widths:
            raise InvalidArgument(f"tensor {name} has a width that the {codebook} codebook does not have")
        trellis = self.checkpoint.take(name, (k // _TILE, n // _TILE, *words), [torch.int16])
        suh, svh = self._scales(f"{module}.su", k), self._scales(f"{module}.sv", n)
        bias = self.checkpoint.take(f"{module}.bias", [n], FLOAT_TYPES) if has_bias else None
        if bias is not None and bias.dtype == torch.float32:
            bias = bias.half()  # As in exllamav3.
        self.checkpoint.drop(f"{module}.scale")  # No part of the format's arithmetic.
        return Linear.exl3(trellis, suh, svh, codebook, bias, inputs, outputs)

    def _codebook(self, module: str) -> Codebook:
        found = [name for name in CODEBOOK_MARKERS if f"{module}.{name}" in self.checkpoint]
        if len(found) > 1:
            raise InvalidArgument(f"tensors {module}.mcg and {module}.mul1 name two codebooks for one module")
        for name in found:
            value = int(self.checkpoint.take(f"{module}.{name}", (), [torch.int32])) % 2**32
            if value != CODEBOOK_MARKERS[name]:
                raise InvalidArgument(
                    f"tensor {module}.{name} holds {value:#x}, but must hold {CODEBOOK_MARKERS[name]:#x}"
                )
        return found[0] if found else "3inst"

    def _scales(self, signs: str, size: int) -> Tensor:
        """The packed signs of older checkpoints count only where the scales are absent."""
        if signs in self.checkpoint and f"{signs}h" not in self.checkpoint:
            return ops.exl3_unpack_signs(self.checkpoint.take(signs, [size // 16], [torch.int16]).clone())
        self.checkpoint.drop(signs)
        return self.checkpoint.take(f"{signs}h", [size], [torch.float16]).clone()
