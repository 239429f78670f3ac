import argparse
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from samebits.cli.files import STDIN
from samebits.cli.model import add_model_arguments, load_model, positive
from samebits.cli.prompts import Entry, read_prompts
from samebits.cli.run_output import BatchOutput, Output, SingleOutput
from samebits.errors import InvalidArgument
from samebits.llm import DEFAULT_DRAFT_TOKENS, DEFAULT_STREAMS, LLM, NGRAM
from samebits.receipt import Receipt
from samebits.replacing import check_writable
from samebits.request import Request, Settings
from samebits.results import Generation, Interrupted, InvalidLogits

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
    add_model_arguments(parser)

    add = parser.add_argument_group("settings, which a line of JSON may override").add_argument
    add("--max-tokens", type=positive, default=64, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, which keeps all")
    add("--top-p", type=float, default=1, metavar="P", help="default: 1, which keeps all")
    add("--seed", type=int, default=0, metavar="N", help="the same for every prompt (default: 0)")
    add("--ignore-eos", action="store_true", help="do not stop at the model's end-of-sequence tokens")

    add = parser.add_argument_group("the engine's options, which change no bit").add_argument
    add(
        "--streams",
        type=positive,
        default=DEFAULT_STREAMS,
        metavar="N",
        help="the most prompts in a step (default: %(default)s)",
    )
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
        seed=arguments.seed,
    )
    prompts, receipt = arguments.prompts, arguments.receipt
    entries = read_prompts(prompts) if prompts else [Entry(Request(arguments.prompt), {})]
    if receipt and prompts not in (None, STDIN) and receipt.exists() and receipt.samefile(prompts):
        raise InvalidArgument(f"--receipt would overwrite the prompts in {prompts}")
    if receipt:
        check_writable(receipt)
    options = ("streams", "chunk", "cache_tokens", "draft", "draft_tokens")
    llm = load_model(arguments, **{name: getattr(arguments, name) for name in options})
    if receipt:
        llm.weights_sha256()  # It is kept, so the receipt is written at once after Ctrl-C.

    output = (BatchOutput if prompts else SingleOutput)(llm, arguments, entries)
    outcomes: Sequence[object]
    stopped_by, start = None, time.perf_counter()
    try:
        outcomes = _generate(llm, arguments, entries, settings, output)
    except (Interrupted, InvalidLogits) as error:
        stopped_by, outcomes = error, error.results
    seconds = time.perf_counter() - start
    results = {index: each for index, each in enumerate(outcomes) if isinstance(each, Generation)}
    try:
        if receipt and results:
            Receipt.of(llm, results.values()).save(receipt)
    finally:
        output.finish(results, seconds)
    if stopped_by:
        raise stopped_by
    return 0


def _generate(
    llm: LLM, arguments: argparse.Namespace, entries: list[Entry], settings: Settings, output: Output
) -> list[Generation]:
    options = dataclasses.asdict(settings)
    options["stop_tokens"] = [] if arguments.ignore_eos else None
    with output.showing() as callbacks:
        return llm.generate([entry.request for entry in entries], raw=arguments.raw, **options, **callbacks)
