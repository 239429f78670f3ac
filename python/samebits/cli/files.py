"""The files that commands read and write."""

import json
import re
import struct
from pathlib import Path

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.files.json_files import parse_json
from samebits.files.reading import read_rest

STDIN = Path("-")


def read_input_ids(path: Path) -> list[int]:
    """One sequence, from a safetensors or JSON file. A batch of one counts."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
            # A safetensors file starts with a small 64-bit number. JSON never has four zero bytes in a row.
            if start[4:] == bytes(4):
                return _ids_in_safetensors(path)
            content = start + read_rest(file, path)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
    return _ids_in_json(content, path)


def _ids_in_safetensors(path: Path) -> list[int]:
    dtype, shape, content = _native.read_tensor(path, "input_ids")
    if dtype not in ("i32", "i64") or len(shape) not in (1, 2) or shape[:-1] not in ([], [1]):
        raise InvalidArgument(
            f"{path}: input_ids must be i32 or i64 of shape [T] or [1, T], not {dtype} {shape}"
        )
    return list(memoryview(content).cast("i" if dtype == "i32" else "q"))


def _ids_in_json(content: bytes, path: Path) -> list[int]:
    ids = parse_json(content, path)
    if isinstance(ids, dict):
        ids = ids.get("input_ids")
    if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list):
        ids = ids[0]
    if not isinstance(ids, list):
        raise InvalidArgument(f"{path} must hold a list of token ids, or an object with one under input_ids")
    for position, token in enumerate(ids):
        if type(token) is not int:
            raise InvalidArgument(f"{path}: entry {position} is {json.dumps(token):.40}, not a token id")
    return ids


def logits_header(rows: int, vocabulary: int) -> bytes:
    """The start of a safetensors file that holds f32 `logits` alone."""
    entry = {"dtype": "F32", "shape": [rows, vocabulary], "data_offsets": [0, 4 * rows * vocabulary]}
    header = json.dumps({"logits": entry}).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32 with any kind of line ends, which become LF."""
    try:
        with open(0, "rb", closefd=False) if path == STDIN else path.open("rb") as file:
            content = read_rest(file, name_of(path))
    except OSError as error:
        raise InvalidArgument(f"cannot read {name_of(path)}: {error.strerror}") from error
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = _with_lf(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        raise InvalidArgument(
            f"{name_of(path)}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8"
        ) from error
    return _with_lf(text)


def _with_lf(text: str) -> str:
    return re.sub(r"\r(?:\r?\n)?", "\n", text)  # Windows can turn CR LF into CR CR LF.
