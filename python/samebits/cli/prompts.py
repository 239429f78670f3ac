"""Reads a file of prompts: lines of text, or JSON Lines."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.cli.files import name_of, read_text
from samebits.cli.model import note
from samebits.errors import InvalidArgument
from samebits.llm import naming
from samebits.request import SETTING_NAMES, Request, Settings, is_one_sequence, token_ids

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# An object, a list of objects, or a line that is a list of ids.
_JSON_START = re.compile(r'\s*((\[\s*)?\{\s*"|\[ *\d+ *(, *\d+ *)*\] *(\n|$))')
_VALUE_START = re.compile(r"\S")
_PROMPT_KEYS = ("prompt", "prompt_tokens", "input_ids")
_KEYS = (*_PROMPT_KEYS, *SETTING_NAMES, "raw", "id")


@dataclass(frozen=True)
class Entry:
    request: Request
    labels: dict[str, Any]
    """Its `line` and any `id`, to repeat beside the result."""


def read_prompts(path: Path) -> list[Entry]:
    source = name_of(path)
    text = read_text(path).replace("\n\ufeff", "\n")  # Files that were joined keep their byte-order marks.
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InvalidArgument(f"{source}, line {line}: a NUL character; save the file as UTF-8 text")
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        entries = _json_entries(text, source)
    else:
        entries = [
            Entry(Request(line, name=f"{source}, line {number}"), {"line": number})
            for number, line in enumerate(text.split("\n"), 1)
            if line.strip()
        ]
    if not entries:
        raise InvalidArgument(f"{source} holds no prompts")
    return entries


def _json_values(text: str, source: str) -> Iterator[tuple[int, str, Any]]:
    """Each prompt's first line, name and value. A value may span lines, or be a list of prompts."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start, name = found.start(), f"{source}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{name}: not valid JSON: {error}") from error
        if isinstance(value, list) and value and not is_one_sequence(value):
            yield from ((line, f"{name}, entry {index}", item) for index, item in enumerate(value))
        else:
            yield line, name, value


def _json_entries(text: str, source: str) -> list[Entry]:
    entries, unknown = [], {}
    for line, name, value in _json_values(text, source):
        fields = value if isinstance(value, dict) else {"prompt": value}
        with naming(name):
            for key in fields:
                if key not in _KEYS and key not in unknown:
                    _refuse_misspelling(key)
                    unknown[key] = line
            request = _request(fields, name)
            _refuse_unwritable(fields.get("id"))
        entries.append(Entry(request, {"line": line} | ({"id": fields["id"]} if "id" in fields else {})))
    if unknown:
        note(f"{source}: ignoring the keys {', '.join(map(json.dumps, unknown))}")
    return entries


def _refuse_misspelling(key: str) -> None:
    if meant := difflib.get_close_matches(key.lower().replace("-", "_"), _KEYS, 1, cutoff=0.83):
        raise InvalidArgument(f'unknown key {json.dumps(key)}: did you mean "{meant[0]}"?')


def _refuse_unwritable(label: object) -> None:
    try:
        json.dumps(label, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"its id cannot be repeated as JSON: {error}") from error


def _request(fields: dict[str, Any], name: str) -> Request:
    given = [key for key in _PROMPT_KEYS if fields.get(key) is not None]
    if len(given) != 1:
        keys = given or [key for key, value in fields.items() if value is not None]
        found = ", ".join(map(json.dumps, keys)) or "no values"
        raise InvalidArgument(f"it must have one of {', '.join(_PROMPT_KEYS)}, but has {found}")
    prompt = fields[given[0]]
    if given[0] == "prompt" and not isinstance(prompt, str | list):
        raise InvalidArgument(f"a prompt must be text or a list of token ids, not {json.dumps(prompt):.40}")
    if given[0] != "prompt" or isinstance(prompt, list):
        prompt = token_ids(given[0], prompt)
    if not isinstance(raw := fields.get("raw"), bool | None):
        raise InvalidArgument(f"raw must be true or false, not {json.dumps(raw):.40}")
    # A table with empty cells is exported with its whole numbers as 5.0.
    settings = {key: _whole_if_exact(fields.get(key)) for key in SETTING_NAMES}
    request = Request(prompt, **settings, raw=raw, name=name)
    request.settings(Settings())  # Refuses a bad one before the model is loaded.
    return request


def _whole_if_exact(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
