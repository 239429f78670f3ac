import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from samebits.errors import InvalidArgument


def _open_draft(path: Path) -> tuple[BinaryIO, Path]:
    """A new file beside the one that `path` leads to, and that one."""
    if path.exists() and not path.is_file():
        raise InvalidArgument(f"cannot write {path}: it is not a regular file")
    target = Path(os.path.realpath(path))
    try:
        return target.with_name(f".{target.name}.{os.getpid()}.part").open("xb"), target
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from error


def check_writable(path: Path) -> None:
    """Refuses now what `replacing` would refuse after a long run."""
    file, _ = _open_draft(path)
    file.close()
    os.unlink(file.name)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only if the block completes."""
    file, target = _open_draft(path)
    draft = Path(file.name)
    try:
        with file:
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
