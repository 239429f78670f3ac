"""The command line. A command is a module with `SUMMARY`, `add_arguments(parser)` and `main(arguments)`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from samebits import _native
from samebits.cli import info, kld, logits, native, replay, run, serve, verify
from samebits.cli.model import follow_if_launched, note
from samebits.cli.signals import Signals
from samebits.errors import Error, InvalidArgument

_COMMANDS = {
    "run": run,
    "serve": serve,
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


def _say(cause: str) -> None:
    line = "".join(letter if letter.isprintable() else " " for letter in cause)
    note(f"samebits: {line}")


def _give_up_stdout() -> None:
    """Or the flush at exit would fail again, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signals = Signals()
    try:
        words = sys.argv[1:] if argv is None else argv
        if words and words[0] in native.SUMMARIES:
            native.become(words[0], words[1:])
        arguments = _parser().parse_args(words, argparse.Namespace(signals=signals))
        follow_if_launched(arguments)
        with signals:
            status: int = arguments.main(arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        _say("interrupted" if signals.first == signal.SIGINT else f"stopped by {signals.first.name}")
        status = _BY_SIGNAL + signals.first
    except BrokenPipeError:
        status = _BY_SIGNAL + signal.SIGPIPE
    except (Error, OSError, MemoryError) as error:
        _say("out of memory" if isinstance(error, MemoryError) else str(error))
        status = _REFUSED
    _give_up_stdout()
    return status
