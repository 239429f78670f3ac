import argparse
import contextlib
import dataclasses
import datetime
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

from samebits.audit.receipt import Receipt
from samebits.cli.answer import Answer
from samebits.cli.batch import Batch
from samebits.cli.files import STDIN
from samebits.cli.journal import Journal, open_journal
from samebits.cli.model import (
    add_engine_arguments,
    add_model_arguments,
    engine_options,
    load_model,
    note,
)
from samebits.cli.prompts import Entry, read_prompts
from samebits.cli.run_output import BatchOutput, SingleOutput
from samebits.cli.run_settings import add_settings, files_of, samples_of, settings_of
from samebits.engine.llm import LLM
from samebits.engine.request import Request
from samebits.errors import Error, InvalidArgument
from samebits.files.replacing import check_writable

SUMMARY = "Generate answers to one prompt or many."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="the user's message")
    source.add_argument(
        "--prompts", type=Path, metavar="FILE", help="a prompt on each line, as text or JSON; - reads stdin"
    )
    parser.add_argument("--raw", action="store_true", help="continue text without the chat template")
    parser.add_argument("--logprobs", action="store_true", help="report each token's log-probabilities")
    parser.add_argument("--receipt", type=Path, metavar="FILE", help="write a receipt, for samebits replay")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="add each answer and its receipt as it finishes, and resume from those",
    )
    parser.add_argument(
        "--date",
        type=datetime.date.fromisoformat,
        metavar="YYYY-MM-DD",
        help="today, to the chat template (default: 2024-07-26)",
    )
    add_model_arguments(parser)

    add_settings(parser)

    add_engine_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    settings = settings_of(arguments)
    entries = read_prompts(arguments.prompts) if arguments.prompts else [Entry(Request(arguments.prompt), {})]
    entries = samples_of(entries, arguments)
    _refuse_overwriting(arguments)
    if arguments.receipt:
        check_writable(arguments.receipt)
    with open_journal(arguments.out) if arguments.out else contextlib.nullcontext() as journal:
        llm = load_model(arguments, **engine_options(arguments))
        if arguments.receipt or journal:
            llm.weights_sha256()  # It is kept, whatever then happens to the files.
        settings = dataclasses.replace(settings, stop_tokens=[] if arguments.ignore_eos else llm.stop_tokens)
        _run(llm, arguments, Batch(llm, entries, settings, arguments, journal), journal)
    return 0


def _refuse_overwriting(arguments: argparse.Namespace) -> None:
    paths = files_of(arguments) | {name: getattr(arguments, name) for name in ("prompts", "out", "receipt")}
    given = [(name.replace("_", "-"), path) for name, path in paths.items() if path not in (None, STDIN)]
    for (first, one), (second, other) in itertools.combinations(given, 2):
        if second not in ("out", "receipt"):
            continue
        exist = one.exists() and other.exists()
        if one.samefile(other) if exist else os.path.realpath(one) == os.path.realpath(other):
            raise InvalidArgument(f"--{second} would overwrite the file of --{first}, {one}")


def _run(llm: LLM, arguments: argparse.Namespace, batch: Batch, journal: Journal | None) -> None:
    """Whatever stops it, the finished answers reach their files first, and then stdout."""
    output = (BatchOutput if batch.entries[0].labels else SingleOutput)(llm, arguments, batch.entries)
    failures: list[BaseException] = []
    start = time.perf_counter()
    try:
        try:
            with output.showing() as callbacks:
                batch.run(**callbacks)
        finally:
            arguments.signals.hold()
    except BaseException as error:
        failures.append(error)
    seconds = time.perf_counter() - start
    if failures and not batch.answers and not hasattr(failures[0], "results"):
        raise failures[0]  # The batch never started.

    is_saved = False
    try:
        batch.keep_the_rest(failures[0] if failures else None)
        if arguments.receipt and batch.answers:
            _receipt_of(llm, batch.answers).save(arguments.receipt)
        is_saved = bool(arguments.receipt or journal)
    except (Error, OSError) as error:
        failures.append(error)
        is_saved = _rescue(llm, batch.answers)
    if arguments.signals.allow():
        failures.append(KeyboardInterrupt())

    try:
        output.finish(dict(sorted(batch.answers.items())), seconds)
        sys.stdout.flush()
    except OSError as error:
        failures.append(error)
    # A reader of text that goes away, as `head` does, has had all that it wanted.
    harmless = () if arguments.json else BrokenPipeError
    if not is_saved and any(
        isinstance(each, OSError) and not isinstance(each, harmless) for each in failures
    ):
        _rescue(llm, batch.answers)
    if failures:
        raise failures[0]


def _receipt_of(llm: LLM, answers: dict[int, Answer]) -> Receipt:
    return Receipt.of_records(llm, [answer.record for _, answer in sorted(answers.items())])


def _rescue(llm: LLM, answers: dict[int, Answer]) -> bool:
    """For answers that could not be written where they should."""
    if not answers:
        return False
    try:
        receipt = _receipt_of(llm, answers)
        path = Path(tempfile.mkdtemp(prefix="samebits-"), "receipt.json")
        receipt.save(path)
    except (Error, OSError) as error:
        note(f"the finished answers could not be kept in a temporary file either: {error}")
        return False
    note(f"the {len(answers)} finished answers are kept in {path}")
    return True
