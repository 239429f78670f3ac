"""Declares an op to PyTorch and to the extension, and picks the way that a call takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.ops._gradients import bar_gradients, refuse_tangents
from samebits.ops._schema import schema

__all__ = ["Call", "last_call"]

_LIBRARY = torch.library.Library("samebits", "DEF")  # type: ignore[no-untyped-call]

_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_any_requires_grad = torch._C._any_requires_grad


class Call(NamedTuple):
    """What an op ran."""

    op: str
    device: str
    variant: str
    """It is "twin" on the CPU."""
    workspace_bytes: int


def last_call() -> Call | None:
    """The latest op that this thread ran or queued. Replaying a CUDA graph does not count."""
    ran = _native.last_call()
    return None if ran is None else Call(*ran)


def declare(
    name: str,
    *,
    writes: Sequence[str],
    struct: str = "",
    names: Mapping[str, str] | None = None,
    types: Mapping[str, str] | None = None,
    fp8: Sequence[str] = (),
    versioned: bool = False,
) -> Callable[..., None]:
    """Registers `torch.ops.samebits.<name>`, and returns a function of its arguments, all by position.

    They are the fields of the C++ op `struct` (by default `name`), spread out as in arguments.hpp, and then
    the variant. The rest is what a struct cannot say:

    - `writes` names the tensors that the op writes.
    - `names` renames fields, such as "gate.scale" to "gate_scale". The other options take the new names.
    - `types` narrows an optional tensor to "Tensor" or "NoneType", or a size to a constant "int".
    - `fp8` names the tensors that the custom op also takes as bytes.
    - `versioned` says that its order has changed, so the numerics version comes last.
    """
    struct = struct or name
    fields = schema(struct, writes, names or {}, types or {})
    options = "str? variant, int? numerics=None" if versioned else "str? variant"
    _LIBRARY.define(f"{name}({fields}, {options}) -> ()", tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    custom_op = getattr(torch.ops.samebits, name).default
    parameters = custom_op._schema.arguments
    parameter_names = [parameter.name for parameter in parameters]
    written = [place for place, parameter in enumerate(parameters) if parameter.is_write]
    fp8_places = [parameter_names.index(field) for field in fp8]
    run = _native.BoundOp(struct, parameter_names, written).call

    def run_dispatched(*values: Any) -> None:
        typed = [*values, None][: len(parameters)]  # The dispatcher leaves out a default.
        for place in fp8_places:
            if values[place] is not None and values[place].dtype == torch.uint8:
                typed[place] = values[place].view(torch.float8_e4m3fn)
        run(tuple(typed), True)

    def run_fake(*values: Any) -> None:
        # One meta tensor brings a call here, and real outputs would then be left unwritten.
        tensors = [
            (field, tensor)
            for field, value in zip(parameter_names, values, strict=False)
            for tensor in (value if isinstance(value, list) else [value])
            if isinstance(tensor, Tensor)
        ]
        for field, tensor in tensors:
            if tensor.device != tensors[0][1].device:
                raise InvalidArgument(
                    f"{name}: {field} is on {tensor.device}, but {tensors[0][0]} is on {tensors[0][1].device}"
                )

    def run_under_autograd(*values: Any) -> None:
        if _is_grad_enabled() and _any_requires_grad(*values):
            bar_gradients(name, [values[place] for place in written], values)
        with torch._C._AutoDispatchBelowAutograd():
            custom_op(*values)

    _LIBRARY.impl(name, run_dispatched, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run_under_autograd, "Autograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(custom_op, run_fake, lib=_LIBRARY)

    def call(*values: Any) -> None:
        if forward_ad._current_level >= 0:
            refuse_tangents(name, values)
        # The dispatcher costs more than all the rest, so it only gets the calls that something wants to see.
        if _is_compiling() or (_is_grad_enabled() and _any_requires_grad(*values)) or not run(values, False):
            custom_op(*values)

    return call
