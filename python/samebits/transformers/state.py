"""`load_state_dict` for a whole model, which checks every tensor before it writes any."""

from typing import Any

from torch import Tensor, nn

from samebits.transformers.module import Module, State, assigns, check_own_tensors


def check_before_loading(model: nn.Module, state: State, prefix: str, metadata: Any, *_: object) -> None:
    """A hook, whose `state` is PyTorch's own copy."""
    _check(model, state, prefix, assigns(metadata))
    # PyTorch would freeze the parameters that it assigns, which may be another model's.
    state.update({key: value.detach() for key, value in state.items() if isinstance(value, Tensor)})


def _check(module: nn.Module, state: State, prefix: str, assign: bool) -> None:
    if isinstance(module, Module):
        module.check_state(state, prefix, assign)
    else:
        check_own_tensors(module, state, prefix, assign)
    for name, child in module._modules.items():
        start = f"{prefix}{name}."
        if child is not None and (part := {k: v for k, v in state.items() if k.startswith(start)}):
            _check(child, part, start, assign)
