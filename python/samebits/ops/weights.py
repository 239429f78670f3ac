"""The weights of linear layers. They share the tensors that they are given, and never copy them."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from torch import Tensor

from samebits.errors import InvalidArgument
from samebits.ops._gradients import standing_for
from samebits.ops._outputs import FP8_BLOCK, fp8_blocks
from samebits.ops.exl3 import Codebook, exl3_input_exponent
from samebits.ops.fp8 import fp8_quantize_weight

__all__ = ["DenseWeight", "Exl3Weight", "Fp8Weight"]

_EXL3_BLOCK = 128
_EXL3_TILE = 16


class TensorHolder:
    """Tensors and the options that go with them."""

    _TENSORS: ClassVar[tuple[str, ...]] = ()
    _OPTIONS: ClassVar[tuple[str, ...]] = ()

    def tensors(self) -> dict[str, Tensor]:
        """Its tensors by name, such as for a module's buffers."""
        return {name: getattr(self, name) for name in self._TENSORS if getattr(self, name) is not None}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """The same weight in other memory: `tensors` replace those of their names, with equal values."""
        copy = object.__new__(type(self))
        for name in self._TENSORS + self._OPTIONS:  # torch.compile cannot walk a __dict__.
            setattr(copy, name, getattr(self, name))
        for name, tensor in tensors.items():
            if name not in self._TENSORS:
                raise InvalidArgument(f"{type(self).__name__} has no tensor {name}")
            setattr(copy, name, tensor)
        return copy

    def to(self, device: torch.device | str | int) -> Self:
        """The same weight on `device`. It shares the tensors that are there already."""
        if isinstance(device, torch.dtype):
            raise InvalidArgument(f"{type(self).__name__}.to takes a device, not a dtype")
        return self.with_tensors({name: tensor.to(device) for name, tensor in self.tensors().items()})

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors().values())).device

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self.tensors().items())
        return f"{type(self).__name__}({shapes}, device={self.device})"


def _check(
    owner: object, name: str, tensor: Tensor, *dtypes: torch.dtype, shape: list[int] | None = None
) -> None:
    start = f"{type(owner).__name__}: {name}"
    if not isinstance(tensor, Tensor):
        raise InvalidArgument(f"{start} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InvalidArgument(f"{start} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if shape is not None and list(tensor.shape) != shape:
        raise InvalidArgument(f"{start} must have shape {shape}, not {list(tensor.shape)}")


def _check_bias(owner: object, bias: Tensor | None, shape: list[int]) -> None:
    if bias is not None:
        _check(owner, "bias", bias, torch.float32, torch.bfloat16, torch.float16, shape=shape)


def _check_range(start: int, stop: int, outputs: int, block: int) -> None:
    if not 0 <= start < stop <= outputs:
        raise InvalidArgument(f"outputs {start} to {stop} are no range of the weight's {outputs}")
    if start % block != 0 or (stop % block != 0 and stop != outputs):
        raise InvalidArgument(f"outputs {start} to {stop} must be whole blocks of {block}")


class _Matrix(TensorHolder):
    def __init__(self, weight: Tensor, bias: Tensor | None, constant: bool, *dtypes: torch.dtype) -> None:
        _check(self, "weight", weight, *dtypes)
        if weight.ndim not in (2, 3):
            raise InvalidArgument(
                f"{type(self).__name__}: weight must be [N, K] or [E, N, K], not {list(weight.shape)}"
            )
        _check_bias(self, bias, list(weight.shape[:-1]))
        self.weight = weight
        self.bias = bias
        self.constant = constant

    @property
    def in_features(self) -> int:
        return self.weight.shape[-1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[-2]

    def _rows(self, start: int, stop: int) -> dict[str, Tensor]:
        bias = {} if self.bias is None else {"bias": self.bias[..., start:stop]}
        return {"weight": self.weight[..., start:stop, :], **bias}


class DenseWeight(_Matrix):
    """A bf16 or f16 `weight` [N, K] with its `bias` [N]; or those of stacked experts, [E, N, K] and [E, N].

    `constant` is as `constant_weights` of `fp8_gemm`.
    """

    _TENSORS = ("weight", "bias")
    _OPTIONS = ("constant",)

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, constant: bool = False) -> None:
        super().__init__(weight, bias, constant, torch.bfloat16, torch.float16)

    def slice_outputs(self, start: int, stop: int) -> Self:
        """A view that gives these columns of the output."""
        _check_range(start, stop, self.out_features, 1)
        return self.with_tensors(self._rows(start, stop))


class Fp8Weight(_Matrix):
    """An e4m3 `weight` [N, K] with an f32 `scale` for each 128 x 128 block, and a `bias` [N].

    Stacked experts have a leading axis E on each. A scale of a narrower type is widened. With `ue8m0`, the
    scales of the layer's input are powers of two. `constant` is as `constant_weights` of `fp8_gemm`.
    """

    _TENSORS = ("weight", "scale", "bias")
    _OPTIONS = ("ue8m0", "constant")

    def __init__(
        self,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        ue8m0: bool = False,
        constant: bool = False,
    ) -> None:
        super().__init__(weight, bias, constant, torch.float8_e4m3fn)
        grid = [*weight.shape[:-2], fp8_blocks(self.out_features), fp8_blocks(self.in_features)]
        _check(
            self,
            "scale",
            scale,
            torch.float32,
            torch.bfloat16,
            torch.float16,
            torch.float8_e8m0fnu,
            shape=grid,
        )
        self.scale = scale.float()
        self.ue8m0 = ue8m0

    @classmethod
    def quantize(cls, weight: Tensor, bias: Tensor | None = None, *, ue8m0: bool = False) -> Self:
        """From an f32, bf16 or f16 matrix [N, K]."""
        with torch.no_grad():
            values, scale = fp8_quantize_weight(weight, ue8m0)
        return cls(values, standing_for(scale, [weight]), bias, ue8m0=ue8m0)

    def slice_outputs(self, start: int, stop: int) -> Self:
        """A view that gives these columns of the output, which are whole blocks of 128."""
        _check_range(start, stop, self.out_features, FP8_BLOCK)
        scale = self.scale[..., start // FP8_BLOCK : fp8_blocks(stop), :]
        return self.with_tensors({**self._rows(start, stop), "scale": scale})


class Exl3Weight(TensorHolder):
    """An EXL3 layer as stored: `trellis` [K / 16, N / 16, 16 * bits], `suh` [K], `svh` [N], `bias` [N].

    K and N are padded to multiples of 128; `out_features` leaves the padding out of the output. The
    constructor reads `suh` on the host, unless it is given the `input_exponent` that `exl3_input_exponent`
    finds.
    """

    _TENSORS = ("trellis", "suh", "svh", "bias")
    _OPTIONS = ("codebook", "out_features", "input_exponent")

    def __init__(
        self,
        trellis: Tensor,
        suh: Tensor,
        svh: Tensor,
        codebook: Codebook = "mcg",
        bias: Tensor | None = None,
        *,
        out_features: int | None = None,
        input_exponent: int | None = None,
    ) -> None:
        _check(self, "trellis", trellis, torch.int16)
        if trellis.ndim != 3:
            raise InvalidArgument(f"Exl3Weight: trellis must have 3 axes, not shape {list(trellis.shape)}")
        outputs = trellis.shape[1] * _EXL3_TILE
        _check(self, "suh", suh, torch.float16, shape=[trellis.shape[0] * _EXL3_TILE])
        _check(self, "svh", svh, torch.float16, shape=[outputs])
        _check_bias(self, bias, [outputs])
        if codebook not in ("3inst", "mcg", "mul1"):
            raise InvalidArgument(
                f"Exl3Weight: codebook must be '3inst' or 'mcg' or 'mul1', not {codebook!r}"
            )
        if out_features is not None and not outputs - _EXL3_BLOCK < out_features <= outputs:
            raise InvalidArgument(f"Exl3Weight: {out_features} out_features are not padded to {outputs}")
        self.trellis = trellis
        self.suh = suh
        self.svh = svh
        self.codebook = codebook
        self.bias = bias
        self.out_features = outputs if out_features is None else out_features
        self.input_exponent = exl3_input_exponent(suh) if input_exponent is None else input_exponent

    @property
    def in_features(self) -> int:
        """With the padding, which an input may lack."""
        return self.suh.shape[0]

    def slice_outputs(self, start: int, stop: int) -> Self:
        """A view that gives these columns of the output, which are whole blocks of 128."""
        _check_range(start, stop, self.out_features, _EXL3_BLOCK)
        end = stop + -stop % _EXL3_BLOCK
        bias = {} if self.bias is None else {"bias": self.bias[start:end]}
        trellis = self.trellis[:, start // _EXL3_TILE : end // _EXL3_TILE]
        part = self.with_tensors({"trellis": trellis, "svh": self.svh[start:end], **bias})
        part.out_features = stop - start
        return part


Weight = Tensor | DenseWeight | Fp8Weight | Exl3Weight
