from typing import Any

import torch
from torch import Tensor

from samebits.transformers.formats import HALF_TYPES
from samebits.transformers.module import Module


class Trainable(Module):
    """A class that one of transformers' modules is given, so that its parameters and hooks stay in place.

    The parameters are master weights. Each pass rounds them anew, as the engine does when it loads them.
    """

    fp8 = False
    unrounded: frozenset[str] = frozenset()  # The vectors that a 16-bit model held in another dtype.

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and the rounded weights."""
        return self.model_dtype if self.model_dtype in HALF_TYPES else torch.bfloat16

    @property
    def format(self) -> str:
        return "FP8" if self.fp8 else "16-bit"

    def vector(self, name: str) -> Tensor:
        """A parameter that is no matrix, rounded."""
        master: Tensor = getattr(self, name)
        keeps = name in self.unrounded and self.model_dtype in HALF_TYPES
        return master if keeps else master.to(self.dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # A compiler may leave a rounding out.
    def __call__(self, *args: Any, **options: Any) -> Any:
        return super().__call__(*args, **options)
