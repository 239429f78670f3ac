"""Reads and checks the files of receipts, in every format that a release has written."""

import dataclasses
import datetime
import json
import os
import re
import reprlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from samebits import _native
from samebits.audit.receipt import FORMAT, FORMAT_VERSION, RUNNING_HASH_DIGITS, Receipt, Record
from samebits.engine.checks import MAX_COUNT, whole_number
from samebits.engine.settings import Settings
from samebits.errors import InvalidArgument, naming
from samebits.files.reading import read_rest
from samebits.one_line import one_line
from samebits.text.conversation import Conversation

_MAX_BYTES = 1_000_000_000
_LABELS = ("index", "line", "id", "sample")
_FOR_EACH_TOKEN = ("running_hashes", "logprobs", "sampled_logprobs", "top_logprobs")
_VALUE_START = re.compile(r"\S")

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(min_length=1, fail_fast=True)]
_Ids = _List[Annotated[int, Field(ge=-MAX_COUNT, le=MAX_COUNT)]]
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_Commit = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]


def _name(value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"must be a name, not {reprlib.repr(value)}")
    return value


_Name = Annotated[Any, BeforeValidator(_name)]  # A path need not be UTF-8, which pydantic's own strings are.


def _by_token(pairs: list[tuple[int, float]]) -> dict[int, float]:
    if len(by_token := dict(pairs)) < len(pairs):
        raise ValueError("a token is repeated")
    return by_token


_Pair = Annotated[tuple[int, float], Field(strict=False)]  # From a list.
_Likeliest = Annotated[list[Annotated[list[_Pair], AfterValidator(_by_token)]], Field(fail_fast=True)]


class _Strict(BaseModel):
    """An unknown key would be a claim that nothing checks."""

    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())


class _Settings1(_Strict):
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop_tokens: Annotated[list[int], Field(fail_fast=True)]


class _Settings2(_Settings1):
    """Settings checks the values, and has the defaults."""

    min_p: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    stop: Any = None
    json_schema: Any = None
    grammar: Any = None
    shown_tokens: Any = None
    top_logprobs: Any = None
    prompt_logprobs: Any = None


class _Record1(_Strict):
    settings: _Settings1
    prompt_tokens: _Ids
    tokens: _Ids
    finish: Literal["stop_token", "max_tokens", "context_limit"]
    logits_sha256: _Sha256
    running_hashes: _List[Annotated[str, Field(pattern=f"^[0-9a-f]{{{RUNNING_HASH_DIGITS}}}$")]]

    @model_validator(mode="after")
    def _one_for_each_token(self) -> Self:
        for key, values in self:
            if key in _FOR_EACH_TOKEN and values is not None and len(values) != len(self.tokens):
                raise ValueError(f"it has {len(self.tokens)} tokens, but {len(values)} {key}")
        return self


class _Record2(_Record1):
    settings: _Settings2
    finish: Literal["stop_token", "stop_string", "max_tokens", "context_limit"]  # type: ignore[assignment]
    logprobs: _List[float]
    sampled_logprobs: _List[float]
    prompt_text: str | None
    text: str | None
    stop_string: str | None = None
    top_logprobs: _Likeliest | None = None
    prompt_logprobs: Annotated[list[float], Field(fail_fast=True)] | None = None
    prompt_top_logprobs: _Likeliest | None = None
    llguidance_version: str | None = None
    messages: Any = None
    tools: Any = None
    template_options: Any = None
    date: Annotated[str, AfterValidator(datetime.date.fromisoformat)] | None = None


class _Model1(_Strict):
    numerics_version: Annotated[int, Field(ge=1)]
    profile: _Name
    model: _Name
    weights_sha256: _Sha256
    config_sha256: _Sha256
    quant: Literal["fp8"] | None


class _Model2(_Model1):
    commit: _Commit | None
    tokenizer: _Name | None
    tokenizer_commit: _Commit | None
    tokenizer_sha256: _Sha256 | None
    cache: Literal["fp8", "nvfp4"] | None = None


_FORMATS: dict[int, tuple[type[_Model1], type[_Record1]]] = {1: (_Model1, _Record1), 2: (_Model2, _Record2)}


def _checked(kind: type[_Strict], value: object) -> dict[str, Any]:
    try:
        return dict(kind.model_validate(value))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = one_line(".".join(map(str, first["loc"])))
        causes = {"missing": f"it has no {place}", "extra_forbidden": f"it has the unknown key {place!r}"}
        message = first["msg"].removeprefix("Value error, ")
        raise InvalidArgument(
            causes.get(first["type"], f"{place}: {message}" if place else message)
        ) from None


def _record(own: dict[str, Any]) -> Record:
    own["settings"] = Settings(**{key: value for key, value in own["settings"] if value is not None})
    chat = [own.pop(key, None) for key in ("messages", "tools", "template_options", "date")]
    return Record(**own, conversation=None if chat == [None] * 4 else Conversation.of(*chat))


def _parse(fields: dict[str, Any], version: int) -> Receipt:
    model_kind, record_kind = _FORMATS[version]
    if "generations" not in fields:
        fields["generations"] = [{key: fields.pop(key) for key in record_kind.model_fields if key in fields}]
    listed, records = fields.pop("generations"), []
    model = _checked(model_kind, fields)
    if not isinstance(listed, list) or not listed:
        raise InvalidArgument("it has no list of generations")
    for index, value in enumerate(listed):
        with naming(f"generation {index}" if len(listed) > 1 else None):
            records.append(record := _record(_checked(record_kind, value)))
            if {record.text is None, record.prompt_text is None} != {model.get("tokenizer_sha256") is None}:
                raise InvalidArgument("it must have both texts and a tokenizer_sha256, or none of the three")
    return Receipt(**model, generations=records, format_version=version)


def parse_receipt(value: object, name: object) -> Receipt:
    """From parsed JSON. The labels of a line of `run --out` are passed over."""
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise InvalidArgument(f'{name} is not a receipt: it lacks "format": "{FORMAT}"')
    with naming(f"{name} is damaged"):
        version = whole_number("format_version", value.get("format_version"), 1)
    if version > FORMAT_VERSION:
        raise InvalidArgument(
            f"{name} has format version {version}, but samebits {_native.VERSION} reads up to "
            f"{FORMAT_VERSION}: upgrade samebits"
        )
    known = ("format", "format_version", *(_LABELS if version > 1 else ()))
    with naming(f"{name} is damaged"):
        return _parse({key: item for key, item in value.items() if key not in known}, version)


def json_values(content: bytes, name: object) -> Iterator[Any]:
    """One after another, however they are divided into lines."""
    decoder, end = json.JSONDecoder(object_pairs_hook=_without_repeats), 0
    try:
        text = content.decode(json.detect_encoding(content))
        while found := _VALUE_START.search(text, end):
            value, end = decoder.raw_decode(text, found.start())
            yield value
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} is damaged: it is not valid JSON: {error}") from error


def is_same_model(one: Receipt, other: Receipt) -> bool:
    """Whether all but their generations and the names are equal."""
    apart: dict[str, Any] = {
        "generations": [],
        "model": "",
        "commit": None,
        "tokenizer": None,
        "tokenizer_commit": None,
    }
    return dataclasses.replace(one, **apart) == dataclasses.replace(other, **apart)


def read_receipt(path: str | os.PathLike[str]) -> Receipt:
    values = json_values(_read_objects(path), path)
    receipt = parse_receipt(next(values), path)
    for number, value in enumerate(values, 2):
        if not is_same_model(receipt, later := parse_receipt(value, f"line {number} of {path}")):
            raise InvalidArgument(f"line {number} of {path} is of another model than its first")
        receipt.generations.extend(later.generations)
    return receipt


def _read_objects(path: str | os.PathLike[str]) -> bytes:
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reader might see one value of a repeated key, while the other is checked."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is repeated")
    return fields
