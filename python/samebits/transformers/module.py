from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class Module(nn.Module):
    """The base of the modules that samebits puts in a model.

    Parameters are cast as usual. Buffers belong to a format, so `.to()` moves them and keeps their dtypes.
    """

    out_dtype: torch.dtype | None = None  # By default, the input's.

    @property
    def description(self) -> str:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = [buffer for buffer in self._buffers.values() if buffer is not None]

        def keeping_format(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in buffers):
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(keeping_format, recurse)  # type: ignore[no-untyped-call]
        return self


def frozen(tensor: Tensor) -> nn.Parameter:
    """A parameter stays the same object, so that tied weights stay tied."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
