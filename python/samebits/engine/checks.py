"""Checks of the numbers and lists that a caller gives."""

import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from samebits.errors import InvalidArgument

MAX_COUNT = 2**31 - 1  # Beyond any context or vocabulary, so a larger count means the same.


def _as_int(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Without `most`, anything beyond MAX_COUNT becomes MAX_COUNT."""
    number = _as_int(value)
    if number is None:
        raise InvalidArgument(f"{name} must be a whole number, not {reprlib.repr(value)}")
    if number < least:
        raise InvalidArgument(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise InvalidArgument(f"{name} must be at most {most}, not {number}")
    return min(number, MAX_COUNT) if most is None else number


def real_number(name: str, value: Any, least: float, most: float) -> float:
    is_real = isinstance(value, float | int | numbers.Real) and not isinstance(value, bool)
    if not is_real or not least <= value <= most:
        raise InvalidArgument(
            f"{name} must be a number from {least:g} to {most:g}, not {reprlib.repr(value)}"
        )
    return float(value)


def as_list(name: str, values: Any) -> list[Any]:
    """Arrays and tensors hand over their content in one piece."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | bytearray | Mapping) or not isinstance(values, Iterable):
        raise InvalidArgument(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def is_one_sequence(items: Sequence[object]) -> bool:
    """Whether these are token ids, rather than a batch."""
    return bool(items) and isinstance(items[0], numbers.Number)


def token_ids(name: str, values: object, vocabulary: int | None = None) -> list[int]:
    ids, listed = [], as_list(name, values)
    if set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) < (vocabulary or MAX_COUNT):
        return listed  # Far quicker, for a long prompt.
    for position, value in enumerate(listed):
        token = _as_int(value)
        if token is None:
            cause = f"{reprlib.repr(value)} at position {position} is not a token id"
        elif abs(token) > MAX_COUNT:
            cause = f"token {token} at position {position} does not fit in 32 bits"
        elif vocabulary is not None and not 0 <= token < vocabulary:
            cause = f"token {token} at position {position} is outside the vocabulary of {vocabulary}"
        else:
            ids.append(token)
            continue
        raise InvalidArgument(f"{name}: {cause}")
    return ids
