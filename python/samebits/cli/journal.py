"""The file of `run --out`: a line for each answer, written as it finishes, from which a run resumes."""

import contextlib
import json
import os
from collections.abc import Iterator, KeysView
from pathlib import Path
from typing import Any, BinaryIO

from samebits.audit.receipt import Receipt
from samebits.errors import InvalidArgument
from samebits.files.replacing import open_locked, replacing

_START = b'{"index": '


class Journal:
    """Each line is a receipt of one generation, after the labels of its prompt."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        from samebits.audit.receipt_file import (  # They need pydantic, which is slow to import.
            json_values,
            parse_receipt,
        )

        self.path = path
        self._file = file
        self._places: dict[int, tuple[int, int]] = {}
        """The offset and length of each index's line."""
        self._end = 0
        self.earlier: dict[int, Receipt] = {}
        """What the file held, by the index of the prompt."""
        start = file.read(len(_START))
        if not _START.startswith(start):
            raise InvalidArgument(f"{path} was not written by run --out, which would add to it")
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                break  # A kill cut it short. The next answer overwrites it.
            name = f"line {number} of {path}"
            fields = next(json_values(line, name), None)
            receipt = parse_receipt(fields, name)
            if (
                not isinstance(fields, dict)
                or type(index := fields.get("index")) is not int
                or len(receipt.generations) != 1
            ):
                raise InvalidArgument(f"{name} was not written by run --out")
            self.earlier[index] = receipt
            self._note(index, line)

    def add(self, index: int, labels: dict[str, Any], receipt: Receipt) -> None:
        line = f"{json.dumps({'index': index} | labels | receipt.fields())}\n".encode()
        try:
            os.ftruncate(self._file.fileno(), self._end)
            written = 0
            while written < len(line):
                written += os.pwrite(self._file.fileno(), line[written:], self._end + written)
        except OSError as error:
            raise InvalidArgument(f"cannot write {self.path}: {error.strerror}") from error
        self._note(index, line)

    def indices(self) -> KeysView[int]:
        return self._places.keys()

    def sort(self) -> None:
        """Puts the lines in the order of their prompts, so that the file does not tell how the run went."""
        with replacing(self.path) as ordered:
            for _, (offset, length) in sorted(self._places.items()):
                ordered.write(os.pread(self._file.fileno(), length, offset))

    def _note(self, index: int, line: bytes) -> None:
        self._places[index] = self._end, len(line)
        self._end += len(line)


@contextlib.contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    target = Path(os.path.realpath(path))
    is_new = not target.exists()
    with open_locked(target, path) as file:
        try:
            yield Journal(path, file)
        finally:
            if is_new and os.fstat(file.fileno()).st_size == 0:
                target.unlink(missing_ok=True)
