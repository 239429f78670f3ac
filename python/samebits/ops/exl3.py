"""The parts of an EXL3 layer."""

from typing import Literal

import torch
from torch import Tensor

from samebits import _native
from samebits.ops._op import declare
from samebits.ops._outputs import shaped, size

__all__ = ["exl3_decode", "exl3_input_exponent", "exl3_unpack_signs"]

Codebook = Literal["3inst", "mcg", "mul1"]

_decode = declare("exl3_decode", writes=["out"])


def exl3_decode(
    trellis: Tensor, codebook: Codebook = "mcg", *, out: Tensor | None = None, variant: str | None = None
) -> Tensor:
    """The f16 matrix Q [K, N] that an int16 `trellis` [K / 16, N / 16, 16 * bits] encodes."""
    out = shaped(trellis, [16 * size(trellis, 0), 16 * size(trellis, 1)], torch.float16, out)
    _decode(trellis, codebook, out, variant)
    return out


def exl3_input_exponent(suh: Tensor) -> int:
    """The power of two by which a layer scales its input. It reads `suh` on the host."""
    return _native.exl3_input_exponent(suh.cpu())


def exl3_unpack_signs(packed: Tensor) -> Tensor:
    """`suh` or `svh` [n] from the int16 `su` or `sv` [n / 16] of older checkpoints. It works on the host."""
    return _native.exl3_unpack_signs(packed.cpu()).to(packed.device)
