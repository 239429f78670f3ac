"""An op's PyTorch schema, which follows from the fields of its C++ struct."""

from collections.abc import Collection, Mapping

from samebits import _native

# Any other parameter has the name of its field, however deep that is nested.
_NAMES = {"epsilon": "eps", "activation.kind": "activation"}
_WRITTEN = {"Tensor": "Tensor!", "Tensor?": "Tensor!?", "Tensor[]": "Tensor(a!)[]"}
_NARROWER = {"Tensor?": ("Tensor", "NoneType"), "SymInt": ("int",)}


def schema(struct: str, writes: Collection[str], names: Mapping[str, str], types: Mapping[str, str]) -> str:
    """The parameters of `declare`'s op. Raises TypeError for whatever does not fit the struct."""
    fields = _native.op_parameters(struct)
    if unknown := names.keys() - {path for path, _ in fields}:
        raise TypeError(f"{struct} has no field {min(unknown)}")
    parameters: dict[str, str] = {}
    for path, kind in fields:
        name = names.get(path) or _NAMES.get(path) or path.rpartition(".")[2]
        if name in parameters:
            raise TypeError(f"{struct} has two parameters named {name}: give {path} another name")
        if name in types and types[name] not in _NARROWER.get(kind, ()):
            raise TypeError(f"{struct}: {name} is {kind}, which cannot be narrowed to {types[name]}")
        kind = types.get(name, kind)
        if name in writes and kind not in _WRITTEN:
            raise TypeError(f"{struct}: {name} is {kind}, which cannot be written")
        parameters[name] = _WRITTEN[kind] if name in writes else kind
    if unknown := {*writes, *types} - parameters.keys():
        raise TypeError(f"{struct} has no parameter {min(unknown)}")
    return ", ".join(f"{kind} {name}" for name, kind in parameters.items())
