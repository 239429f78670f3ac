"""The command line. A command is a module with `SUMMARY`, `add_arguments(parser)` and `main(arguments)`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from samebits import _native
from samebits.cli import info, kld, logits, native, replay, run, verify
from samebits.errors import Error, InvalidArgument

_COMMANDS = {
    "run": run,
    "logits": logits,
    "replay": replay,
    "verify": verify,
    "kld": kld,
    "info": info,
}
_REFUSED = 2
_BY_SIGNAL = 128


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="samebits", description="LLM inference with the same bits on a Hopper GPU or a CPU."
    )
    version = f"samebits {_native.VERSION}, numerics version {_native.NUMERICS_VERSION}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    for name, summary in native.SUMMARIES.items():
        commands.add_parser(name, help=summary)
    return parser


def _refuse(cause: str) -> int:
    line = "".join(letter if letter.isprintable() else " " for letter in cause)
    print(f"samebits: {line}", file=sys.stderr)
    return _REFUSED


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words = sys.argv[1:] if argv is None else argv
        if words and words[0] in native.SUMMARIES:
            native.become(words[0], words[1:])
        arguments = _parser().parse_args(words)
        status: int = arguments.main(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("samebits: interrupted", file=sys.stderr)
        return _BY_SIGNAL + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails again.
        return _BY_SIGNAL + signal.SIGPIPE
    except (Error, OSError) as error:
        return _refuse(str(error))
    except MemoryError:
        return _refuse("out of memory")
    return status
