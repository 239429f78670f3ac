import json
from pathlib import Path
from typing import Any

from samebits.errors import InvalidArgument
from samebits.files.reading import read_model_file

_MAX_VALUES = 1_000_000  # An added token has about eight.


def parse_json(content: bytes, source: Path) -> Any:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{source} is not valid JSON: {error}") from error


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a model's optional JSON file; empty if there is no such file."""
    return parse_settings(read_model_file(path), path)


def parse_settings(content: bytes | None, path: Path) -> dict[str, Any]:
    if content is None:
        return {}
    # Parsed, a file of nothing but small values would take twenty times its size.
    if sum(map(content.count, b",[{")) > _MAX_VALUES:
        raise InvalidArgument(f"{path} holds more than {_MAX_VALUES} values")
    settings = parse_json(content, path)
    if not isinstance(settings, dict):
        raise InvalidArgument(f"{path} must hold a JSON object")
    return settings
