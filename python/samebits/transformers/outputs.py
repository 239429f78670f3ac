"""A patched model's outputs are frozen. PyTorch's error for their `backward()` would not say why."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.utils.generic import ModelOutput

from samebits.ops._gradients import NoGradient, tensors_in

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_UNWRAPPED = torch.overrides.get_default_nowrap_functions()


class FrozenOutput(Tensor):
    """So is what is computed from it, until that meets a tensor that requires gradients."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        has_mode = not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack()
        if has_mode or any(kind not in (cls, Tensor) for kind in types):  # Those may take only plain tensors.
            args, kwargs = tree_map_only(cls, cls._plain, (args, kwargs or {}))
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if function in _BACKWARD and not all(root.requires_grad for root in tensors_in(args[:1])):
                raise NoGradient("the model is frozen, and has no backward pass: patch with trainable=True")
            result = function(*args, **(kwargs or {}))
            keeps = torch.is_grad_enabled() or function is Tensor.detach  # nn.Parameter relies on that.
            return _frozen(result) if keeps and function not in _UNWRAPPED else result

    def _plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, form: str) -> str:
        return format(self._plain(), form)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Any:
        return self._plain().detach().clone().requires_grad_(self.requires_grad)


def _frozen(value: Any) -> Any:
    if type(value) is Tensor and value.is_floating_point() and not value.requires_grad:
        return value.as_subclass(FrozenOutput)
    return tuple(map(_frozen, value)) if type(value) is tuple else value


def mark_outputs(_model: object, _args: object, output: Any) -> Any:
    """A hook after a model's forward pass."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return output
    if isinstance(output, ModelOutput):
        for name, value in list(output.items()):
            output[name] = _frozen(value)
    return _frozen(output)
