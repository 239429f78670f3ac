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
from samebits.cli.model import add_model_arguments, load_model, note, positive
from samebits.cli.prompts import Entry, read_prompts
from samebits.cli.run_output import BatchOutput, SingleOutput
from samebits.engine.llm import DEFAULT_DRAFT_TOKENS, LLM, NGRAM
from samebits.engine.request import Request, Settings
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

    add = parser.add_argument_group("settings, which a line of JSON may override").add_argument
    add("--max-tokens", type=positive, default=64, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, which keeps all")
    add("--top-p", type=float, default=1, metavar="P", help="default: 1, which keeps all")
    add("--seed", type=int, metavar="N", help="the same for every prompt (default: each draws its own)")
    add("--ignore-eos", action="store_true", help="do not stop at the model's end-of-sequence tokens")

    add = parser.add_argument_group("the engine's options, which change no bit").add_argument
    add("--streams", type=positive, metavar="N", help="the most prompts in a step, up to 512")
    add("--chunk", type=positive, metavar="N", help="the most tokens in a step")
    add("--cache-tokens", type=positive, metavar="N", help="room in the cache (default: it grows)")
    add("--draft", metavar=f"{NGRAM}|MODEL", help="guess tokens ahead, by look-up or with a smaller model")
    add("--draft-tokens", type=positive, metavar="N", help=f"how many (default: {DEFAULT_DRAFT_TOKENS})")


def main(arguments: argparse.Namespace) -> int:
    settings = Settings(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed or 0,
    )
    entries = read_prompts(arguments.prompts) if arguments.prompts else [Entry(Request(arguments.prompt), {})]
    _refuse_overwriting(arguments)
    if arguments.receipt:
        check_writable(arguments.receipt)
    with open_journal(arguments.out) if arguments.out else contextlib.nullcontext() as journal:
        options = ("streams", "chunk", "cache_tokens", "draft", "draft_tokens")
        llm = load_model(arguments, **{name: getattr(arguments, name) for name in options})
        if arguments.receipt or journal:
            llm.weights_sha256()  # It is kept, whatever then happens to the files.
        settings = dataclasses.replace(settings, stop_tokens=[] if arguments.ignore_eos else llm.stop_tokens)
        _run(llm, arguments, Batch(llm, entries, settings, arguments, journal), journal)
    return 0


def _refuse_overwriting(arguments: argparse.Namespace) -> None:
    paths = {
        name: path
        for name in ("prompts", "out", "receipt")
        if (path := getattr(arguments, name)) not in (None, STDIN)
    }
    for (first, one), (second, other) in itertools.combinations(paths.items(), 2):
        exist = one.exists() and other.exists()
        if one.samefile(other) if exist else os.path.realpath(one) == os.path.realpath(other):
            raise InvalidArgument(f"--{second} would overwrite the file of --{first}, {one}")


def _run(llm: LLM, arguments: argparse.Namespace, batch: Batch, journal: Journal | None) -> None:
    """Whatever stops it, the finished answers reach their files first, and then stdout."""
    output = (BatchOutput if arguments.prompts else SingleOutput)(llm, arguments, batch.entries)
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
