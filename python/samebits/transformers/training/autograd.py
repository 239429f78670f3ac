"""Ways to give an op a backward pass, which must be correct but has no promised bits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Gradients = Sequence[Tensor | None]
Formula = Callable[..., Tensor]
"""An op's mathematics, in PyTorch's ops."""
Backward = Callable[[Tensor, Sequence[Tensor], Sequence[bool]], Gradients]
"""From the result's gradient, the inputs, and which of them need a gradient."""


def backward_pass(backward: Callable[..., Gradients]) -> Any:
    """For a `Function.backward` that chooses its own dtypes, even if it is called under autocast."""

    @functools.wraps(backward)
    def without_autocast(context: Any, *gradients: Tensor | None) -> Gradients:
        device = next((each.device.type for each in gradients if each is not None), "cpu")
        with torch.autocast(device, enabled=False):
            return tuple(backward(context, *gradients))

    return once_differentiable(without_autocast)


def differentiate(
    formula: Formula, gradient: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]
) -> Gradients:
    """Runs the formula again, so that the forward pass has to keep only the inputs."""
    leaves = [tensor.detach().requires_grad_(need) for tensor, need in zip(inputs, needed, strict=True)]
    with torch.enable_grad():
        result = formula(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, gradient.to(result.dtype)))
    return [next(found) if need else None for need in needed]


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, op: Callable[..., Tensor], backward: Backward, *inputs: Tensor) -> Tensor:
        context.gradients = backward
        context.save_for_backward(*inputs)  # Autograd then refuses weights that have changed since.
        return op(*inputs)

    @staticmethod
    @backward_pass
    def backward(context: Any, gradient: Tensor) -> Gradients:
        return None, None, *context.gradients(gradient, context.saved_tensors, context.needs_input_grad[2:])


def with_backward(op: Callable[..., Tensor], backward: Backward, *inputs: Tensor) -> Tensor:
    """`op(*inputs)`. `backward` should hold no activation: checkpointing can free only `inputs`."""
    result: Tensor = _WithBackward.apply(op, backward, *inputs)  # type: ignore[no-untyped-call]
    return result


def with_formula(op: Callable[..., Tensor], formula: Formula, *inputs: Tensor) -> Tensor:
    """`op(*inputs)`, with the gradients of `formula(*inputs)`."""
    return with_backward(op, functools.partial(differentiate, formula), *inputs)
