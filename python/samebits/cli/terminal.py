"""Keeps a model's or a stranger's text from commanding the terminal."""

import json
import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def for_stdout(text: str) -> str:
    """A terminal gets control characters spelled out, except tabs and line feeds. A file gets the text."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text) if sys.stdout.isatty() else text


def quoted(text: str) -> str:
    """As one line of JSON, so that it cannot pass for the lines around it."""
    line = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in line)
