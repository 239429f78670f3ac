from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from samebits.errors import InvalidArgument

State = dict[str, Any]
"""The entries of a state_dict that lie under a module, with their full names."""


class Module(nn.Module):
    """The base of the modules that samebits puts in a model.

    Parameters are cast as usual. Buffers belong to a format, so `.to()` moves them and keeps their dtypes.
    """

    out_dtype: torch.dtype | None = None  # By default, the input's.
    model_dtype = torch.bfloat16  # What a weight is rounded to before it is quantized.

    @property
    def description(self) -> str:
        raise NotImplementedError

    def check_state(self, state: State, prefix: str, assign: bool) -> None:
        """Refuses what it cannot load with its meaning. It writes nothing, and leaves out its children."""
        check_own_tensors(self, state, prefix, assign)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = [buffer for buffer in self._buffers.values() if buffer is not None]

        def keeping_format(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in buffers):
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(keeping_format, recurse)  # type: ignore[no-untyped-call]
        self.model_dtype = fn(torch.empty(0, dtype=self.model_dtype, device="cpu")).dtype
        return self


def frozen(tensor: Tensor) -> nn.Parameter:
    """A parameter stays the same object, so that tied weights stay tied."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


def is_unquantized(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1


def assigns(metadata: dict[str, Any]) -> bool:
    return bool(metadata.get("assign_to_params_buffers"))


def check_tensor(key: str, given: Any, held: Tensor, assign: bool, casts: bool = True) -> None:
    if not isinstance(given, Tensor):
        raise InvalidArgument(f"{key} must be a torch.Tensor, not {type(given).__name__}")
    if given.shape != held.shape:
        raise InvalidArgument(f"tensor {key} has shape {list(given.shape)}, but must have {list(held.shape)}")
    if given.is_meta and not held.is_meta:
        raise InvalidArgument(f"tensor {key} is on the meta device, and has no values")
    if assign and (given.dtype, given.device) != (held.dtype, held.device):
        raise InvalidArgument(
            f"tensor {key} is {given.dtype} on {given.device}, "
            f"but assign=True needs {held.dtype} on {held.device}"
        )
    if given.dtype != held.dtype and not (casts and is_unquantized(given) and is_unquantized(held)):
        raise InvalidArgument(f"tensor {key} is {given.dtype}, but the model holds it as {held.dtype}")


def check_own_tensors(module: nn.Module, state: State, prefix: str, assign: bool) -> None:
    for name, held in (module._parameters | module._buffers).items():
        if held is not None and prefix + name in state and name not in module._non_persistent_buffers_set:
            check_tensor(prefix + name, state[prefix + name], held, assign)
