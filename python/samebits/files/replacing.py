"""Writes files so that a reader never sees half of one, and two writers never mix."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from samebits.errors import InvalidArgument


def open_locked(path: Path, name: Path) -> BinaryIO:
    """Opens or creates `path` for this process alone, with its content. Refusals call it `name`."""
    if name.exists() and not name.is_file():
        raise InvalidArgument(f"cannot write {name}: it is not a regular file")
    try:
        file = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b")  # noqa: SIM115
    except OSError as error:
        raise InvalidArgument(f"cannot write {name}: {error.strerror}") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):
        is_ours = False
    except OSError:  # Some cluster file systems have no locks.
        is_ours = True
    if not is_ours:
        file.close()
        raise InvalidArgument(f"cannot write {name}: another process is writing it")
    return file


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[tuple[BinaryIO, Path, Path]]:
    """An empty file beside the one that `path` leads to, and both paths. It takes over a killed writer's."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name}.part"
    with open_locked(draft, path) as file:
        try:
            file.truncate()
            yield file, draft, target
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def check_writable(path: Path) -> None:
    """Refuses now what `replacing` would refuse after a long run."""
    with _draft_of(path) as (_, draft, _):
        draft.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place and the permissions of `path` only if the block completes."""
    with _draft_of(path) as (file, draft, target):
        with contextlib.suppress(OSError):  # There may be no such file yet.
            shutil.copymode(target, draft)
        yield file
        file.flush()
        os.fsync(file.fileno())
        draft.replace(target)
