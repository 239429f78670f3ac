"""A folder's safetensors files, read one tensor at a time."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.errors import InvalidArgument
from samebits.one_line import one_line
from samebits.reading import require_regular_file
from samebits.weight_files import weight_files

__all__ = ["Checkpoint", "weight_files"]


class Checkpoint:
    """Each tensor is taken once, so that whatever a model does not use can be refused."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._untaken: dict[str, Any] = {}
        for path in files:
            require_regular_file(path)
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise InvalidArgument(f"cannot read {path}: {one_line(error)}") from error
            for name in file.keys():  # noqa: SIM118
                if self._untaken.setdefault(name, file) is not file:
                    raise InvalidArgument(f"tensor {name} is in {path} and in another shard")

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def untaken(self) -> list[str]:
        return list(self._untaken)

    def peek(self, name: str) -> Tensor:
        """A view of the mapped file: only the parts that are used are read."""
        if name not in self:
            raise InvalidArgument(f"the checkpoint has no tensor {name}")
        tensor: Tensor = self._untaken[name].get_tensor(name)
        return tensor

    def take(self, name: str, shape: Sequence[int], dtypes: Collection[torch.dtype]) -> Tensor:
        tensor = self.peek(name)
        if tensor.dtype not in dtypes:
            raise InvalidArgument(
                f"tensor {name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}"
            )
        if tensor.shape != tuple(shape):
            raise InvalidArgument(
                f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        self.drop(name)
        return tensor

    def drop(self, name: str) -> None:
        self._untaken.pop(name, None)

    def refuse_untaken(self) -> None:
        if names := sorted(self._untaken):
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InvalidArgument(
                f"the checkpoint has tensors that its architecture does not use: {names[0]}{more}"
            )
