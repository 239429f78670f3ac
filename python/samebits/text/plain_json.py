"""Checks that a caller's value is one that JSON can hold, so that a receipt holds exactly it."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from samebits.errors import InvalidArgument

MAX_DEPTH = 100
_MAX_BITS = 1024  # Python refuses to print far longer numbers.


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is not valid UTF-8 at character {error.start}") from error
    return value


def plain_json(name: str, value: object, depth: int = 0) -> Any:
    """A copy that is made of dicts, lists, text, finite numbers, booleans and None."""
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"{name}: values are nested more than {MAX_DEPTH} deep")
    match value:
        case str():
            return checked_text(f"{name}: a text", value)
        case Mapping():
            return {
                checked_text(f"{name}: a key", key): plain_json(name, item, depth + 1)
                for key, item in value.items()
            }
        case list() | tuple():
            return [plain_json(name, item, depth + 1) for item in value]
        case int() if value.bit_length() > _MAX_BITS:
            raise InvalidArgument(f"{name}: a number has more than {_MAX_BITS} bits")
        case None | int():
            return value
        case float() if math.isfinite(value):
            return value
    raise InvalidArgument(f"{name}: JSON cannot hold {reprlib.repr(value)}")
