"""Reads files that may be too large, or not be files at all."""

import io
import os
import stat
from pathlib import Path
from typing import BinaryIO

from samebits.errors import InvalidArgument

MAX_BYTES = 100_000_000


def read_rest(file: BinaryIO, name: object, limit: int = MAX_BYTES) -> bytes:
    """Only a pipe, whose size is unknown, is read before it is found too large."""
    content, size = io.BytesIO(), os.fstat(file.fileno()).st_size
    # In pieces, since one read takes memory for all that it asks for.
    while size <= limit and content.write(file.read(1 << 20)):
        size = content.tell()
    if size > limit:
        raise InvalidArgument(f"{name} is larger than {limit} bytes")
    return content.getvalue()


def require_regular_file(path: Path) -> None:
    """Opening a named pipe would wait for a writer."""
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
    if not stat.S_ISREG(mode):
        raise InvalidArgument(f"cannot read {path}: it is not a regular file")


def read_model_file(path: Path) -> bytes | None:
    """None if it is absent. A dangling link is not: passing over it would change the model's behaviour."""
    if not os.path.lexists(path):
        return None
    require_regular_file(path)
    try:
        with path.open("rb") as file:
            content = read_rest(file, path)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
    if content.startswith(b"version https://git-lfs"):
        raise InvalidArgument(f"{path} is a Git LFS pointer: run `git lfs pull`")
    return content
