"""What the commands that load a model have in common."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn

from samebits import _native
from samebits.engine.llm import CACHE_FORMATS, CPU_PROFILE, DEFAULT_DRAFT_TOKENS, LLM, MTP, NGRAM, choose_gpu
from samebits.engine.ranks import ranks_for
from samebits.engine.ranks.launched import is_launched
from samebits.errors import naming
from samebits.files.hub import ModelName, locate


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face id")
    parser.add_argument("--quant", choices=["fp8"], help="quantize the layers' 16-bit weights on load")
    add_common_arguments(parser)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit of MODEL on the hub")
    parser.add_argument(
        "--tokenizer", metavar="MODEL", help="take the tokenizer and chat template from another model"
    )
    parser.add_argument(
        "--cache",
        choices=CACHE_FORMATS,
        help="quantize the KV cache (default: 16 bits, or as a receipt says)",
    )
    parser.add_argument(
        "--numerics",
        type=positive,
        metavar="N",
        help="the numerics version (default: the newest, or a receipt's)",
    )
    parser.add_argument(
        "--device", default="auto", metavar="auto|cpu|cuda", help="auto takes a supported GPU if there is one"
    )
    parser.add_argument(
        "--ranks",
        type=positive,
        default=1,
        metavar="N",
        help="divide the model among N GPUs, or N processes on the CPU; it changes no bit",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the engine's options, which change no bit").add_argument
    add("--streams", type=positive, metavar="N", help="the most prompts in a step, up to 512")
    add("--chunk", type=positive, metavar="N", help="the most tokens in a step")
    add("--cache-tokens", type=positive, metavar="N", help="room in the cache (default: it grows)")
    add(
        "--draft",
        metavar=f"{NGRAM}|{MTP}|MODEL",
        help="guess tokens ahead: by look-up, with the draft head, or with a smaller model",
    )
    add(
        "--draft-tokens",
        type=positive,
        metavar="N",
        help=f"how many (default: up to {DEFAULT_DRAFT_TOKENS})",
    )


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("streams", "chunk", "cache_tokens", "draft", "draft_tokens")
    return {name: getattr(arguments, name) for name in names}


def note(text: str) -> None:
    with suppress(OSError):  # The terminal may be gone, which is no reason to lose results.
        print(text, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str, in_bytes: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the work done and its total. The bar shows only on a terminal."""
    console = Console(stderr=True)
    columns = TextColumn(title), BarColumn(), DownloadColumn() if in_bytes else MofNCompleteColumn()
    hidden = not console.is_terminal
    with Progress(
        *columns, console=console, transient=True, disable=hidden, redirect_stdout=False
    ) as progress:
        task = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def open_model(model: ModelName, revision: str | None = None, **options: Any) -> LLM:
    """An LLM with these options, loaded behind a progress bar."""
    choose_gpu(options.get("device", "auto"))  # Refuses a missing GPU before any download.
    source = locate(model, revision)  # The hub client draws its own bars.
    if options.get("draft") not in (None, NGRAM, MTP):
        with naming("the draft model"):
            options["draft"] = locate(options["draft"])
    with progress_bar("Loading", in_bytes=True) as on_progress:
        return LLM(source, on_progress=on_progress, **options)


def follow_if_launched(arguments: argparse.Namespace) -> None:
    """Under a launcher, only rank 0 goes on to read and write the command's files."""
    if (ranks := getattr(arguments, "ranks", 1)) > 1 and is_launched(ranks):
        ranks_for(ranks, choose_gpu(arguments.device))


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("revision", "tokenizer", "device", "ranks", "quant", "cache", "numerics")
    return {name: getattr(arguments, name) for name in names}


def load_model(arguments: argparse.Namespace, **options: Any) -> LLM:
    return open_model(arguments.model, **model_options(arguments) | options)


def model_facts(llm: LLM) -> dict[str, object]:
    info = llm.info
    return {
        "architecture": info.architecture,
        "weights": "exl3" if info.exl3 else "mxfp4" if info.mxfp4 else "fp8" if info.fp8 else info.dtype,
        "cache": llm.cache or info.dtype,
        "device": info.device,
        "gpu": None if info.device == "cpu" else _native.gpu_name(choose_gpu(info.device)),
        "ranks": llm.ranks,
        "numerics_version": llm.numerics,
        "profile": info.profile,
    }


def note_what_ran(llm: LLM, requested_device: str, variants: dict[str, list[str]]) -> None:
    facts = model_facts(llm)
    detail = facts["gpu"] or (_native.why_gpu_unusable(0) if requested_device == "auto" else None)
    formats = f"{facts['weights']} weights" + (f", {llm.cache} cache" if llm.cache else "")
    place = f"on {facts['device']}" + (f" in {llm.ranks} ranks" if llm.ranks > 1 else "")
    note(f"{facts['architecture']}, {formats}, {place}" + (f" ({detail})" if detail else ""))
    if llm.info.layers_in_files:
        note("each layer was read from its files for each step, to save memory")
    if facts["profile"] != CPU_PROFILE:
        note(f"arithmetic profile {facts['profile']}: a CPU or an H100 gives other bits")
    if facts["gpu"] and variants:
        note("kernels: " + "; ".join(f"{op} {', '.join(names)}" for op, names in variants.items()))
