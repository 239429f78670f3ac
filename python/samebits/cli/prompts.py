"""Reads a file of prompts: lines of text, or JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.cli.files import name_of, read_text
from samebits.cli.model import note
from samebits.cli.prompt_keys import KEYS, OPTION_KEYS, PROMPT_KEYS, refuse_misspelling, refuse_unsupported
from samebits.engine.checks import is_one_sequence, token_ids
from samebits.engine.request import Request
from samebits.engine.settings import Settings
from samebits.errors import InvalidArgument, naming
from samebits.one_line import one_line
from samebits.text.conversation import Conversation

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OBJECT_START = re.compile(r'\s*+(\[\s*+)?\{\s*+"')
_LIST_START = re.compile(r"\s*+(\[).*")
_VALUE_START = re.compile(r"\S")
# Where one of these is empty, it overrides the command's option with nothing.
_EMPTY: dict[str, object] = {
    "stop_tokens": [],
    "stop": [],
    "shown_tokens": [],
    "tools": [],
    "logit_bias": {},
    "template_options": {},
}
_DEFAULTS = Settings()


@dataclass(frozen=True)
class Entry:
    request: Request
    labels: dict[str, Any]
    """Its `line`, any `id` and any `sample`, to repeat beside the result."""


def read_prompts(path: Path) -> list[Entry]:
    source = name_of(path)
    text = read_text(path).replace("\n\ufeff", "\n")  # Files that were joined keep their byte-order marks.
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InvalidArgument(f"{source}, line {line}: a NUL character; save the file as UTF-8 text")
    if path.suffix.lower() in _JSON_SUFFIXES or _starts_as_json(text):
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


def _starts_as_json(text: str) -> bool:
    """With an object, or with a line that is all of a list or its beginning, unlike `[1] Why?`."""
    if _OBJECT_START.match(text):
        return True
    if not (line := _LIST_START.match(text)):
        return False
    try:
        end = json.JSONDecoder().raw_decode(text, line.start(1))[1]
    except json.JSONDecodeError as error:
        end = error.pos
    except (ValueError, RecursionError):  # JSON, but with too many digits or brackets.
        return True
    return not _VALUE_START.search(text, end, line.end())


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
            for key, given in fields.items():
                if key not in KEYS:
                    refuse_unsupported(key, given)
                    if key not in unknown:
                        refuse_misspelling(key)
                        unknown[key] = line
            request = _request(fields, name)
            _refuse_unwritable(fields.get("id"))
        entries.append(Entry(request, {"line": line} | ({"id": fields["id"]} if "id" in fields else {})))
    if unknown:
        note(f"{source}: ignoring the keys {', '.join(map(json.dumps, unknown))}")
    return entries


def _refuse_unwritable(label: object) -> None:
    try:
        json.dumps(label, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"its id cannot be repeated as JSON: {error}") from error


def _request(fields: dict[str, Any], name: str) -> Request:
    if not isinstance(raw := fields.get("raw"), bool | None):
        raise InvalidArgument(f"raw must be true or false, not {json.dumps(raw):.40}")
    options = {key: _option(key, fields[key]) for key in OPTION_KEYS if key in fields}
    request = Request(_prompt(fields), **options, raw=raw, name=name)
    request.settings(_DEFAULTS)  # Refuses a bad one before the model is loaded.
    return request


def _prompt(fields: dict[str, Any]) -> Any:
    fields = fields | {"messages": fields.get("messages") or None}
    given = [key for key in PROMPT_KEYS if fields.get(key) is not None]
    if len(given) != 1:
        keys = given or [key for key, value in fields.items() if value is not None]
        found = ", ".join(map(json.dumps, keys)) or "no values"
        raise InvalidArgument(f"it must have one of {', '.join(PROMPT_KEYS)}, but has {one_line(found)}")
    key, prompt = given[0], fields[given[0]]
    if key == "messages":
        return Conversation.of(prompt).messages
    if key == "prompt" and isinstance(prompt, str):
        return prompt
    if key == "prompt" and not isinstance(prompt, list):
        raise InvalidArgument(f"a prompt must be text or a list of token ids, not {json.dumps(prompt):.40}")
    # Millions of ids are not checked one by one, only to be refused for their number.
    return prompt if isinstance(prompt, list) and set(map(type, prompt)) == {int} else token_ids(key, prompt)


def _option(key: str, value: Any) -> Any:
    """A table with empty cells is exported with "" in them, and with its whole numbers as 5.0."""
    if value in ("", [], {}):
        return value if value == _EMPTY.get(key) else None
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
