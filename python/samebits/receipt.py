"""A record of generations that anyone with the weights can check. docs/receipts.md gives the format."""

import dataclasses
import hashlib
import json
import os
import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.llm import LLM, naming
from samebits.reading import read_rest
from samebits.replacing import replacing
from samebits.request import SETTING_NAMES, Settings, as_list, token_ids, whole_number
from samebits.results import Generation

FORMAT = "samebits-receipt"
FORMAT_VERSION = 1
# Running hashes only locate a difference. The full hash of all rows is what proves equality.
RUNNING_HASH_DIGITS = 16
_MAX_BYTES = 1_000_000_000
_FINISHES = ("stop_token", "max_tokens", "context_limit")
# These say who saved a config, and change when it is merely saved again.
_BOOKKEEPING = ("_name_or_path", "transformers_version")
_INNER_CONFIGS = ("text_config", "vision_config")


def _without_bookkeeping(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _BOOKKEEPING}


def config_sha256(config: dict[str, Any]) -> str:
    kept = _without_bookkeeping(config)
    kept |= {
        key: _without_bookkeeping(kept[key]) for key in _INNER_CONFIGS if isinstance(kept.get(key), dict)
    }
    return hashlib.sha256(json.dumps(kept, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _with_keys(name: str, value: object, keys: Sequence[str]) -> dict[str, Any]:
    """An unknown key would be a claim that nothing checks."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{name} must be an object, not {reprlib.repr(value)}")
    if missing := [key for key in keys if key not in value]:
        raise InvalidArgument(f"{name} has no {missing[0]}")
    if unknown := [key for key in value if key not in keys]:
        raise InvalidArgument(f"{name} has the unknown key {reprlib.repr(unknown[0])}")
    return value


def _hash(name: str, value: object, digits: int = 64) -> str:
    if not isinstance(value, str) or not re.fullmatch(f"[0-9a-f]{{{digits}}}", value):
        raise InvalidArgument(f"{name} must be {digits} hexadecimal digits, not {reprlib.repr(value)}")
    return value


def _one_of(name: str, value: Any, allowed: Sequence[str | None]) -> Any:
    if value not in allowed:
        raise InvalidArgument(f"{name} must be one of {json.dumps(allowed)}, not {reprlib.repr(value)}")
    return value


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise InvalidArgument(f"{name} must be a name, not {reprlib.repr(value)}")
    return value


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


@dataclass(frozen=True)
class Record:
    """What a receipt says of one generation."""

    settings: Settings
    prompt_tokens: list[int]
    tokens: list[int]
    finish: str
    logits_sha256: str
    running_hashes: list[str]

    @classmethod
    def of(cls, generation: Generation) -> Self:
        if generation.logits_sha256 is None:
            raise InvalidArgument("a receipt needs a generation that was made with hash_logits")
        return cls(
            generation.settings,
            generation.prompt_tokens,
            generation.tokens,
            generation.finish,
            generation.logits_sha256,
            [digest[:RUNNING_HASH_DIGITS] for digest in generation.running_hashes],
        )

    @classmethod
    def parse(cls, value: object) -> Self:
        fields = _with_keys("it", value, _field_names(cls))
        hashes = as_list("running_hashes", fields["running_hashes"])
        record = cls(
            Settings(**_with_keys("settings", fields["settings"], SETTING_NAMES)),
            token_ids("prompt_tokens", fields["prompt_tokens"]),
            token_ids("tokens", fields["tokens"]),
            _one_of("finish", fields["finish"], _FINISHES),
            _hash("logits_sha256", fields["logits_sha256"]),
            [_hash("a running hash", digest, RUNNING_HASH_DIGITS) for digest in hashes],
        )
        if not record.prompt_tokens or not record.tokens:
            raise InvalidArgument("prompt_tokens and tokens must not be empty")
        if len(hashes) != len(record.tokens):
            raise InvalidArgument(f"it has {len(record.tokens)} tokens, but {len(hashes)} running_hashes")
        return record


@dataclass(frozen=True)
class Receipt:
    numerics_version: int
    profile: str
    model: str
    """As it was named. Only the hashes say which model it is."""
    weights_sha256: str
    config_sha256: str
    quant: str | None
    generations: list[Record]

    @classmethod
    def of(cls, llm: LLM, generations: Generation | Iterable[Generation]) -> Self:
        """For generations that `llm` made with the weights that it has now."""
        listed = [generations] if isinstance(generations, Generation) else list(generations)
        if not listed:
            raise InvalidArgument("a receipt needs at least one generation")
        records, weights = [Record.of(generation) for generation in listed], llm.weights_sha256()
        if any(generation.weights_version != llm.weights_version for generation in listed):
            raise InvalidArgument("the weights have been updated since: make a receipt before update_weights")
        config = config_sha256(llm.config)
        return cls(_native.NUMERICS_VERSION, llm.info.profile, llm.name, weights, config, llm.quant, records)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        content, damaged = _read_object(path), f"{path} is damaged"
        try:
            fields = json.loads(content, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{damaged}: it is not valid JSON: {error}") from error
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise InvalidArgument(f'{path} is not a receipt: it lacks "format": "{FORMAT}"')
        with naming(damaged):
            version = whole_number("format_version", fields.pop("format_version", None), 1)
        if version > FORMAT_VERSION:
            raise InvalidArgument(
                f"{path} has format version {version}, but samebits {_native.VERSION} reads up to "
                f"{FORMAT_VERSION}: upgrade samebits"
            )
        with naming(damaged):
            return cls._parse(fields)

    @classmethod
    def _parse(cls, fields: dict[str, Any]) -> Self:
        if "generations" not in fields:
            record = {key: fields.pop(key) for key in _field_names(Record) if key in fields}
            fields["generations"] = [record]
        _with_keys("it", fields, _field_names(cls))
        listed, records = as_list("generations", fields["generations"]), []
        if not listed:
            raise InvalidArgument("it has no generations")
        for index, value in enumerate(listed):
            with naming(f"generation {index}" if len(listed) > 1 else None):
                records.append(Record.parse(value))
        return cls(
            whole_number("numerics_version", fields["numerics_version"], 1),
            _text("profile", fields["profile"]),
            _text("model", fields["model"]),
            _hash("weights_sha256", fields["weights_sha256"]),
            _hash("config_sha256", fields["config_sha256"]),
            _one_of("quant", fields["quant"], (None, "fp8")),
            records,
        )

    def to_json(self) -> str:
        """With a line for each key. A lone generation's keys are at the top."""
        fields: dict[str, Any] = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(self),
        }
        records = fields.pop("generations")
        lines = _members(fields | records[0] if len(records) == 1 else fields, "  ")
        if len(records) != 1:
            objects = ",\n".join("    {\n" + _members(record, "      ") + "\n    }" for record in records)
            lines += f',\n  "generations": [\n{objects}\n  ]'
        return f"{{\n{lines}\n}}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as file:
            file.write(self.to_json().encode())


def _read_object(path: str | os.PathLike[str]) -> bytes:
    """Its two ends tell a file of another kind, or one that was cut short, without the cost of parsing it."""
    try:
        with open(path, "rb") as file:
            start = file.peek()
            if start.decode(json.detect_encoding(start), "ignore").lstrip()[:1] not in ("{", ""):
                raise InvalidArgument(f"{path} is not a receipt: it holds no JSON object")
            content = read_rest(file, path, _MAX_BYTES)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
    if not content.rstrip(b"\0 \t\r\n").endswith(b"}"):  # UTF-16 has zero bytes.
        raise InvalidArgument(f"{path} is damaged: it is not valid JSON: it does not end with a brace")
    return content


def _members(fields: dict[str, Any], indent: str) -> str:
    return ",\n".join(f'{indent}"{key}": {json.dumps(value)}' for key, value in fields.items())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reader might see one value of a repeated key, while the other is checked."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is repeated")
    return fields
