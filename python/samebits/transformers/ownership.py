"""Separates a model from whatever it shares, so that patching it changes nothing else."""

import copy
import gc
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from samebits.errors import InvalidArgument
from samebits.transformers.recognition import is_wrapped


def make_own(model: nn.Module) -> None:
    """What is not shared stays the same object. A shared parameter's stand-in uses the same memory."""
    shared = _shared_with_others(model)
    for path, module in model.named_modules():
        if id(module) in shared and is_wrapped(module):
            raise InvalidArgument(
                f"module {path} is shared with another model and its forward is wrapped: patch a deep copy"
            )
    _replace_shared(model, shared, {})
    configs: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, configs)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if _may_be_mapped(tensor) and id(tensor) not in shared:
                tensor.data = tensor.data.clone()


def _may_be_mapped(tensor: Tensor) -> bool:
    """transformers leaves a CPU model's weights in their files, which may be overwritten."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_sparse
    return is_plain and not tensor.untyped_storage().resizable() and not tensor.untyped_storage().is_shared()


def _shared_with_others(model: nn.Module) -> set[int]:
    """The ids of the modules and tensors that can be reached without passing through `model`."""
    # A module does not know its owners, but the collector knows every module that was not frozen.
    alive = {id(thing): thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)}
    own = {id(module): module for module in model.modules()}
    pending = [module for key, module in (alive | own).items() if key not in own or key not in alive]
    shared: set[int] = set()
    while pending:
        module = pending.pop()
        if module is not model and id(module) not in shared:
            held = vars(module)  # Another thread's module may be half made.
            shared.add(id(module))
            shared.update(
                map(id, [*held.get("_parameters", {}).values(), *held.get("_buffers", {}).values()])
            )
            pending += [child for child in held.get("_modules", {}).values() if child is not None]
    return shared


def _replace_shared(module: nn.Module, shared: set[int], copies: dict[int, Any]) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None and id(parameter) in shared:
            if id(parameter) not in copies:
                copies[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
            module._parameters[name] = copies[id(parameter)]
    for name, child in module._modules.items():
        if child is None:
            continue
        if id(child) not in copies:
            copies[id(child)] = _shallow_copy(child) if id(child) in shared else child
            _replace_shared(copies[id(child)], shared, copies)
        module._modules[name] = copies[id(child)]


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, twin)
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    twin._compiled_call_impl = None  # It would call the original.
    return twin
