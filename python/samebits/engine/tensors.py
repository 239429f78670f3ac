"""Borrows other libraries' tensors through DLPack."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from samebits.errors import InvalidArgument

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_DLPACK_CUDA = 2
_DLPACK_DEFAULT_STREAM = 1


def _share(name: str, tensor: Any) -> object:
    if not hasattr(tensor, "__dlpack__"):
        raise InvalidArgument(f"tensor {name} must have __dlpack__, which {type(tensor).__name__} lacks")
    try:
        if hasattr(tensor, "detach"):  # PyTorch shares no tensor that needs gradients.
            tensor = tensor.detach().contiguous()
        if tensor.__dlpack_device__()[0] != _DLPACK_CUDA:
            return tensor
        # The producer makes that stream wait for what its own current stream has yet to write.
        return tensor.__dlpack__(stream=_DLPACK_DEFAULT_STREAM)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgument(f"tensor {name} cannot be shared through DLPack: {error}") from error


def updates_of(weights: NamedTensors) -> Iterator[dict[str, object]]:
    """A collection is one update. An iterator gives one for each tensor, and may then reuse its memory."""
    if not isinstance(weights, Iterable):
        raise InvalidArgument(f"weights must be named tensors or a folder, not {type(weights).__name__}")
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    for group in [pairs] if isinstance(pairs, Collection) else ([pair] for pair in pairs):
        update: dict[str, object] = {}
        for pair in group:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise InvalidArgument(
                    f"weights must be pairs of a name and a tensor, not {type(pair).__name__}"
                )
            if pair[0] in update:
                raise InvalidArgument(f"tensor {pair[0]} is given twice")
            update[pair[0]] = _share(*pair)
        yield update
