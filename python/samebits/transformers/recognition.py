"""Tells what a module computes from its code, since a class's name does not say.

transformers gives each architecture its own copy of a layer. A copy that compiles to the same instructions as
a layer that we know has its meaning.
"""

import dis
import functools
import inspect
import itertools
from types import CodeType, MethodType

from torch import nn


def is_wrapped(module: nn.Module) -> bool:
    """A kernel from the hub, which transformers may put in by default, keeps the meaning of the class."""
    own = vars(module)
    return "forward" in own and not (isinstance(own["forward"], MethodType) and "_kernel_repo" in own)


def _code(kind: type, method: str) -> CodeType | None:
    function = getattr(kind, method, None)
    return getattr(inspect.unwrap(function), "__code__", None) if function else None


def _instructions(code: CodeType | None) -> list[tuple[str, object]] | None:
    return code and [(step.opname, step.argval) for step in dis.get_instructions(code)]


@functools.cache
def _is_copy(kind: type, model: type) -> bool:
    methods = {name for name, value in vars(model).items() if inspect.isfunction(value)}
    return all(
        _instructions(_code(kind, method)) == _instructions(_code(model, method))
        for method in methods - {"__init__", "extra_repr"}
    )


def computes_as(module: nn.Module, model: type) -> bool:
    kind: type = type(module)
    return _is_copy(kind, model)


@functools.cache
def _attribute_pairs(kind: type) -> frozenset[tuple[str, str]]:
    codes = [_code(kind, name) for name in vars(kind) if name not in ("__init__", "_init_weights")]
    return frozenset(
        (first.argval, second.argval)
        for code in codes
        if code
        for first, second in itertools.pairwise(dis.get_instructions(code))
        if first.opname == second.opname == "LOAD_ATTR"
    )


def attribute_read(owner: nn.Module, child: str) -> str | None:
    """An attribute of the child that its owner's code reads, if it does more than call it."""
    kind: type = type(owner)
    return min((second for first, second in _attribute_pairs(kind) if first == child), default=None)
