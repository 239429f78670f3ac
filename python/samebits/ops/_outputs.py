"""Allocates outputs. Sizes are passed on unchecked, so that the op is the one to refuse a wrong shape."""

import torch
from torch import Tensor

from samebits._native import quick_empty
from samebits.errors import InvalidArgument

FP8_BLOCK = 128

_is_compiling = torch.compiler.is_dynamo_compiling


def size(tensor: Tensor, axis: int) -> int:
    """Zero if there is no such axis."""
    try:
        return tensor.shape[axis]
    except IndexError:
        return 0


def fp8_blocks(length: int) -> int:
    return (length + FP8_BLOCK - 1) // FP8_BLOCK


def given(out: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and out.dtype != dtype:
        raise InvalidArgument(f"out must be {dtype}, not {out.dtype}")
    return out


def like(x: Tensor, dtype: torch.dtype | None, out: Tensor | None = None) -> Tensor:
    """`out`, or else a packed tensor with the shape of `x`, and by default its dtype."""
    if out is not None:
        return given(out, dtype)
    made = None if _is_compiling() else quick_empty(x, None, dtype)
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format) if made is None else made


def rows_like(x: Tensor, width: int, dtype: torch.dtype | None, out: Tensor | None = None) -> Tensor:
    """As `like`, with `width` on the last axis."""
    if out is not None:
        return given(out, dtype)
    made = None if _is_compiling() else quick_empty(x, width, dtype)
    return x.new_empty(*x.shape[:-1], width, dtype=dtype) if made is None else made


def shaped(x: Tensor, shape: list[int], dtype: torch.dtype | None, out: Tensor | None = None) -> Tensor:
    """As `like`, with any shape."""
    if out is not None:
        return given(out, dtype)
    made = None if _is_compiling() else quick_empty(x, shape, dtype)
    try:
        return x.new_empty(*shape, dtype=dtype) if made is None else made
    except RuntimeError:
        if min(shape) < 0:
            raise InvalidArgument(f"an output cannot have the shape {shape}") from None
        raise


def sized(x: Tensor, shape: list[int], dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """As `shaped`, for an op that takes a size from its output, and so cannot refuse a wrong `out`."""
    if out is None:
        return shaped(x, shape, dtype)
    if list(out.shape) != shape:
        raise InvalidArgument(f"out must have shape {shape}, not {list(out.shape)}")
    return out


def quantized_like(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales that `fp8_quantize` gives for `x`."""
    width = size(x, -1)
    return rows_like(x, width, torch.float8_e4m3fn), rows_like(x, fp8_blocks(width), torch.float32)
