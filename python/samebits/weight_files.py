"""Which files of a folder hold its weights, by the rules of src/checkpoint/checkpoint.cpp."""

import os
from pathlib import Path, PurePath

from samebits.errors import InvalidArgument
from samebits.json_files import read_settings

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_MAX_NAME = 255


def _stays_inside_folder(name: str) -> bool:
    """The test is on the name alone: in the hub's cache, every file is a link to a place outside."""
    is_name = 0 < len(name) <= _MAX_NAME and name.isprintable()
    return is_name and not PurePath(name).is_absolute() and ".." not in PurePath(name).parts


def weight_files(folder: Path) -> list[str]:
    """Their names, whether or not they are there."""
    index = folder / INDEX
    if os.path.lexists(folder / SINGLE_FILE) or not os.path.lexists(index):
        return [SINGLE_FILE]
    weight_map = read_settings(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InvalidArgument(f"{index} has no weight_map")
    names = set()
    for name in weight_map.values():
        if not isinstance(name, str) or not (name in names or _stays_inside_folder(name)):
            raise InvalidArgument(
                f"{index} names {name!r:.120}, which is not a file inside the model's folder"
            )
        names.add(name)
    return sorted(names)
