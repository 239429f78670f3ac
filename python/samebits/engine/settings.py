"""What decides a generation, besides the model and the prompt."""

import dataclasses
import functools
import hashlib
import json
import re
import secrets
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits import _native
from samebits.engine.checks import MAX_COUNT, as_list, real_number, token_ids, whole_number
from samebits.errors import InvalidArgument
from samebits.text.plain_json import checked_text, plain_json

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_GRAMMAR_CHARACTERS = 100_000
# The time to compile grows with the square of these.
_MAX_COLONS = 5000
_MAX_LINES = 1000
_MAX_SEED = 2**64 - 1
_MAX_F32 = 3.4e38
_SEED_BITS = 52  # Any reader of JSON holds as many exactly.
_RANGES = {
    "temperature": (0, _MAX_F32),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_MAX_BIAS = 100


@dataclass(frozen=True, kw_only=True)
class Settings:
    """With the model and the prompt's tokens, these decide every bit of a generation."""

    max_tokens: int = 64
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_tokens: Sequence[int] = ()
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    stop: Sequence[str] = ()
    json_schema: Mapping[str, Any] | str | None = None
    """It is kept as JSON text, since the order of its properties is that of the answer's."""
    grammar: str | None = None
    shown_tokens: Sequence[int] = ()
    top_logprobs: int = 0
    prompt_logprobs: bool = False

    def __post_init__(self) -> None:
        plain: dict[str, Any] = {
            "max_tokens": whole_number("max_tokens", self.max_tokens, 1),
            "top_k": whole_number("top_k", self.top_k, 0),
            "seed": whole_number("seed", self.seed, 0, _MAX_SEED),
            "stop_tokens": tuple(token_ids("stop_tokens", self.stop_tokens)),
            "logit_bias": _biases(self.logit_bias),
            "stop": _stops(self.stop),
            "json_schema": None if self.json_schema is None else _schema(self.json_schema),
            "grammar": None if self.grammar is None else _grammar("grammar", self.grammar),
            "shown_tokens": tuple(token_ids("shown_tokens", self.shown_tokens)),
            "top_logprobs": whole_number("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
        }
        plain |= {name: real_number(name, getattr(self, name), *limits) for name, limits in _RANGES.items()}
        vars(self).update(plain)
        if struct.pack("f", abs(self.top_p)) == bytes(4):  # The engine takes it as an f32.
            raise InvalidArgument(f"top_p must be above 0, not {self.top_p:g}")
        if not isinstance(self.prompt_logprobs, bool):
            kind = type(self.prompt_logprobs).__name__
            raise InvalidArgument(f"prompt_logprobs must be true or false, not {kind}")
        if self.json_schema is not None and self.grammar is not None:
            raise InvalidArgument("give json_schema or grammar, not both")

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    def fields(self) -> dict[str, Any]:
        """As JSON has them: the basic ones, and the others that ask for something."""
        fields = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if name in _BASIC or value != getattr(_DEFAULTS, name)
        }
        if self.logit_bias:
            fields["logit_bias"] = {str(token): bias for token, bias in self.logit_bias.items()}
        return fields

    def sampling(self) -> _native.Sampling:
        return _native.Sampling(
            top_k=self.top_k,
            seed=self.seed,
            logit_bias=dict(self.logit_bias),
            **{name: getattr(self, name) for name in _RANGES},
        )


def _biases(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"logit_bias must map token ids to numbers, not be a {type(given).__name__}")
    biases = {}
    for key, bias in given.items():
        is_spelled = isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key)  # JSON's keys are text.
        token = whole_number("a token id in logit_bias", int(key) if is_spelled else key, 0, MAX_COUNT)
        if token in biases:
            raise InvalidArgument(f"logit_bias names token {token} twice")
        biases[token] = real_number(f"logit_bias of token {token}", bias, -_MAX_BIAS, _MAX_BIAS)
    return dict(sorted(biases.items()))


def _stops(given: object) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else as_list("stop", given)
    if len(stops) > MAX_STOPS:
        raise InvalidArgument(f"stop has {len(stops)} strings, past the limit of {MAX_STOPS}")
    for stop in stops:
        if not 0 < len(checked_text("a stop string", stop)) <= MAX_STOP_CHARACTERS:
            raise InvalidArgument(
                f"a stop string must have 1 to {MAX_STOP_CHARACTERS} characters, not {len(stop)}"
            )
    return tuple(stops)


def _bounded(name: str, text: object) -> str:
    checked = checked_text(name, text)
    if len(checked) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidArgument(
            f"{name} has {len(checked)} characters, past the limit of {MAX_GRAMMAR_CHARACTERS}"
        )
    return checked


def _grammar(name: str, given: object) -> str:
    text = _bounded(name, given)
    for unit, mark, most in (("keys or rules (colons)", ":", _MAX_COLONS), ("lines", "\n", _MAX_LINES)):
        if (count := text.count(mark)) > most:
            raise InvalidArgument(f"{name} has {count} {unit}, past the limit of {most}")
    return text


def _schema(given: object) -> str:
    return _schema_text(_bounded("json_schema", given)) if isinstance(given, str) else _written(given)


@functools.lru_cache(16)  # Each prompt of a batch checks it again.
def _schema_text(text: str) -> str:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"json_schema is not valid JSON: {error}") from error
    return _written(schema)


def _written(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise InvalidArgument(f"json_schema must be an object, not {type(schema).__name__}")
    text = json.dumps(plain_json("json_schema", schema), ensure_ascii=False, separators=(",", ":"))
    return _grammar("json_schema", text)


SETTING_NAMES = tuple(each.name for each in dataclasses.fields(Settings))
_BASIC = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop_tokens")
_DEFAULTS = Settings()


def fresh_seed() -> int:
    """Neither a seeded `random` nor a fork repeats it."""
    return secrets.randbits(_SEED_BITS)


def sample_seed(seed: int, sample: int) -> int:
    """The seed of one of a prompt's `n` samples, counted from 0. The first has the prompt's own.

    Counting up from it would give seeds 1 and 2 nearly the same samples.
    """
    seed, sample = whole_number("seed", seed, 0, _MAX_SEED), whole_number("sample", sample, 0)
    digits = hashlib.sha256(f"{seed} {sample}".encode()).hexdigest()[: _SEED_BITS // 4]
    return int(digits, 16) if sample else seed
