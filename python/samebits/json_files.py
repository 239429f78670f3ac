import json
from pathlib import Path
from typing import Any

from samebits.errors import InvalidArgument


def parse_json(content: bytes, source: Path) -> Any:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{source} is not valid JSON: {error}") from error


def read_settings(path: Path) -> dict[str, Any]:
    """The object in an optional JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    settings = parse_json(path.read_bytes(), path)
    if not isinstance(settings, dict):
        raise InvalidArgument(f"{path} must hold a JSON object")
    return settings
