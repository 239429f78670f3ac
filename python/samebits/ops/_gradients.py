"""The ops have no backward pass. Autograd is told so, since it would otherwise leave a gradient out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from samebits.errors import Error, InvalidArgument

_LIBRARY = torch.library.Library("samebits_autograd", "DEF")  # type: ignore[no-untyped-call]


class NoGradient(Error, RuntimeError):
    """A gradient was asked for that samebits cannot compute."""


def _refuse(_gradient: Tensor, name: str) -> Tensor:
    raise NoGradient(f"samebits has no backward pass, but a gradient is asked for through its {name}")


# An op, so that torch.compile can trace a backward pass that may never run.
_LIBRARY.define("refuse(Tensor gradient, str name) -> Tensor")  # type: ignore[no-untyped-call]
_LIBRARY.impl("refuse", _refuse, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(
    "samebits_autograd::refuse", lambda gradient, _: gradient.new_empty((), dtype=torch.float32), lib=_LIBRARY
)


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, name: str, *sources: Tensor) -> Tensor:
        context.mark_dirty(result)
        context.op = name
        context.forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (result, *sources)]
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = torch.ops.samebits_autograd.refuse(gradient, context.op)
        first, *others = (never.to(device, dtype).expand(shape) for shape, dtype, device in context.forms)
        return first, None, *others


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        yield from (
            x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Tensor)
        )


def _whole(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _traceable(tensor: Tensor) -> Tensor:
    """Autograd loses track of the views from `split` once one of them is written."""
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return _whole(tensor)
    return tensor


def refuse_tangents(name: str, values: Iterable[object]) -> None:
    duals = map(forward_ad.unpack_dual, tensors_in(values))
    if any(dual.tangent is not None for dual in duals):
        raise NoGradient(f"samebits has no forward-mode gradients, but its {name} is given a tangent")


def bar_gradients(name: str, results: Sequence[object], sources: Sequence[object]) -> None:
    """Makes a backward pass from `results` raise, if one of `sources` requires a gradient."""
    if forward_ad._current_level >= 0:
        refuse_tangents(name, sources)
    needing = [tensor for tensor in tensors_in(sources) if tensor.requires_grad]
    if not needing or not torch.is_grad_enabled():
        return
    if torch._C._are_functorch_transforms_active():  # They cannot take the barrier.
        _refuse(needing[0], name)
    written = [tensor for tensor in tensors_in(results) if tensor.is_floating_point()]
    wholes = [_whole(tensor) if _whole(tensor).is_floating_point() else tensor for tensor in written]
    if any(whole.requires_grad and whole.is_leaf for whole in wholes):
        raise InvalidArgument(f"{name}: a leaf that requires gradients is written only under torch.no_grad()")
    for whole in wholes:
        _Barrier.apply(whole, name, *map(_traceable, needing))  # type: ignore[no-untyped-call]


def standing_for(copy: Tensor, originals: Iterable[Tensor]) -> Tensor:
    """A weight's copy requires gradients if the weight does, without keeping the weight alive."""
    if torch.is_grad_enabled() and any(original.requires_grad for original in originals):
        copy.requires_grad_()
    return copy
