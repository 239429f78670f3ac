"""The commands that are native programs. They lie beside the extension, and parse their own arguments."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from samebits import _native
from samebits.engine.ranks.member import nccl_library
from samebits.errors import Error

SUMMARIES = {
    "contract": "Check that every kernel keeps the promise, or without a GPU every twin.",
    "bench": "Time the kernels.",
}


def become(command: str, arguments: Sequence[str]) -> NoReturn:
    """Replaces this process, so that signals and the exit status are the program's."""
    program = Path(_native.__file__).with_name(f"samebits-{command}")
    if command == "bench":
        arguments = ["--nccl", nccl_library(), *arguments]
    before = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would too.
    try:
        os.execv(program, [str(program), *arguments])
    except OSError as error:
        signal.signal(signal.SIGPIPE, before)
        raise Error(f"cannot run {program}: {error.strerror}") from error
