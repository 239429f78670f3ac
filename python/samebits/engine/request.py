"""What a caller asks for, and the checks that it passes before it reaches the engine."""

import dataclasses
import numbers
import operator
import reprlib
import secrets
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from samebits import _native
from samebits.errors import InvalidArgument

MAX_COUNT = 2**31 - 1  # Beyond any context or vocabulary, so a larger count means the same.
_MAX_SEED = 2**64 - 1
_MAX_F32 = 3.4e38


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


def _real_number(name: str, value: Any, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value <= most:  # type: ignore[operator]
        raise InvalidArgument(f"{name} must be a number from 0 to {most:g}, not {reprlib.repr(value)}")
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
    ids = []
    for position, value in enumerate(as_list(name, values)):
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


@dataclass(frozen=True, kw_only=True)
class Settings:
    """With the model and the prompt's tokens, these decide every bit of a generation."""

    max_tokens: int = 64
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        plain = {
            "max_tokens": whole_number("max_tokens", self.max_tokens, 1),
            "temperature": _real_number("temperature", self.temperature, _MAX_F32),
            "top_k": whole_number("top_k", self.top_k, 0),
            "top_p": _real_number("top_p", self.top_p, 1),
            "seed": whole_number("seed", self.seed, 0, _MAX_SEED),
            "stop_tokens": tuple(token_ids("stop_tokens", self.stop_tokens)),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        if struct.pack("f", abs(self.top_p)) == bytes(4):  # The engine takes it as an f32.
            raise InvalidArgument(f"top_p must be above 0, not {self.top_p:g}")

    def sampling(self) -> _native.Sampling:
        return _native.Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, seed=self.seed
        )


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings))


@dataclass(frozen=True)
class Request:
    """A prompt with settings of its own. Where one is None, that of the call applies."""

    prompt: str | Sequence[int]
    _: KW_ONLY
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_tokens: Sequence[int] | None = None
    raw: bool | None = None
    name: str | None = None
    """What an error calls it."""

    def settings(self, defaults: Settings) -> Settings:
        own = {name: value for name in SETTING_NAMES if (value := getattr(self, name)) is not None}
        return dataclasses.replace(defaults, **own)


@dataclass(frozen=True)
class Job:
    """A request that has passed the checks."""

    name: str | None
    prompt: list[int]
    settings: Settings
    request: _native.Request


def fresh_seed() -> int:
    """Neither a seeded `random` nor a fork repeats it, and any reader of JSON holds it exactly."""
    return secrets.randbits(52)


def as_requests(prompts: object, seed: Any) -> list[Request]:
    """One prompt or several, named, and with their seeds if `seed` lists them."""
    items = [prompts] if isinstance(prompts, str | Request) else as_list("prompts", prompts)
    if is_one_sequence(items):
        items = [items]
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    seeds = as_list("seed", seed) if isinstance(seed, Iterable) else [seed] * len(items)
    if len(seeds) != len(items):
        raise InvalidArgument(f"there are {len(items)} prompts, but {len(seeds)} seeds")
    requests = []
    for index, (item, listed_seed) in enumerate(zip(items, seeds, strict=True)):
        request = item if isinstance(item, Request) else Request(item)
        name = request.name or (f"prompt {index}" if len(items) > 1 else None)
        own_seed = listed_seed if request.seed is None else request.seed
        requests.append(dataclasses.replace(request, name=name, seed=own_seed))
    return requests
