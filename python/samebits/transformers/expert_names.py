"""Experts' tensors in a state_dict, which are fused for a whole layer or separate for each projection."""

import re
from collections import defaultdict

from torch import Tensor

from samebits.errors import InvalidArgument
from samebits.transformers.formats import BLOCK
from samebits.transformers.module import State

FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SCALE = "_scale_inv"


def by_projection(state: State, prefix: str, count: int) -> dict[str, State]:
    """Under separate names, grouped by what follows `prefix`, such as "3.up_proj.". It copies nothing."""
    groups: dict[str, State] = defaultdict(dict)
    for key, tensor in state.items():
        name = key.removeprefix(prefix)
        for separate, part in _split(key, name, tensor, count).items():
            group = groups[separate[: separate.rfind(".") + 1]]
            if prefix + separate in group:
                raise InvalidArgument(f"tensor {prefix}{separate} is given both by itself and fused")
            group[prefix + separate] = part
    first = state.get(f"{prefix}gate_up_proj")
    if f"{prefix}gate_up_proj{_SCALE}" in state and first is not None and first.shape[1] % (2 * BLOCK):
        raise InvalidArgument(f"tensor {prefix}gate_up_proj has a block of scales that spans gate and up")
    return groups


def _split(key: str, name: str, tensor: object, count: int) -> dict[str, object]:
    projections = FUSED.get(name.removesuffix(_SCALE))
    if projections is None:
        return {name: tensor}
    if not isinstance(tensor, Tensor) or tensor.ndim != 3 or len(tensor) != count:
        raise InvalidArgument(f"{key} must be a tensor with a matrix for each of {count} experts")
    ending = f"weight{_SCALE}" if name.endswith(_SCALE) else "weight"
    return {
        f"{index}.{projection}.{ending}": matrix
        for projection, stack in zip(projections, tensor.tensor_split(len(projections), 1), strict=True)
        for index, matrix in enumerate(stack)
    }


def fused_name(key: str) -> str:
    """The tensor that holds a separate one."""
    key = re.sub(r"\d+\.(gate|up)_proj\.weight(?=\w*$)", "gate_up_proj", key)
    return re.sub(r"\d+\.down_proj\.weight(?=\w*$)", "down_proj", key)
