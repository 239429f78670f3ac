import argparse
import dataclasses
import json
import math
import os
from pathlib import Path

from samebits.audit.divergence import DEFAULT_POSITIONS, Divergence, kld
from samebits.audit.logit_sources import DEFAULT_CHUNK, FileSource
from samebits.cli.files import read_input_ids, read_text
from samebits.cli.model import (
    add_model_arguments,
    load_model,
    model_facts,
    note,
    note_what_ran,
    open_model,
    positive,
    progress_bar,
)
from samebits.engine.llm import LLM

SUMMARY = "Measure a model's KL divergence from a reference model or from saved logits."


def _limit(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number of at least 0, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reference",
        metavar="REFERENCE",
        help="a folder, a Hugging Face id, or a safetensors file with logits",
    )
    parser.add_argument("--reference-revision", metavar="REV", help="as --revision, for REFERENCE")
    text = parser.add_mutually_exclusive_group(required=True)
    text.add_argument("--text", type=Path, metavar="FILE", help="a text file, or - for stdin")
    text.add_argument("--tokens", type=Path, metavar="FILE", help="a safetensors or JSON file with input_ids")
    parser.add_argument(
        "--positions",
        type=positive,
        default=DEFAULT_POSITIONS,
        metavar="N",
        help="how many to compare (default: %(default)s)",
    )
    parser.add_argument(
        "--window",
        type=positive,
        metavar="N",
        help=f"the most positions in one context (default: {DEFAULT_POSITIONS})",
    )
    parser.add_argument(
        "--chunk",
        type=positive,
        default=DEFAULT_CHUNK,
        metavar="N",
        help="the most tokens in one of MODEL's passes, which changes no digit (default: %(default)s)",
    )
    parser.add_argument("--max", type=_limit, metavar="KL", help="exit with 1 if the mean is above this")
    parser.add_argument(
        "--plant",
        choices=["batch_rounding", "route_order"],
        help="give MODEL a fault, to see the figure move",
    )
    add_model_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    text = read_text(arguments.text) if arguments.text else read_input_ids(arguments.tokens)
    reference = _open_reference(
        arguments.reference, arguments.reference_revision, arguments.device, arguments.ranks
    )
    model = load_model(arguments, fault=arguments.plant)
    with progress_bar("Positions", in_bytes=False) as on_progress:
        result = kld(
            reference,
            model,
            text,
            positions=arguments.positions,
            window=arguments.window,
            chunk=arguments.chunk,
            on_progress=on_progress,
        )

    passed = None if arguments.max is None else result.mean <= arguments.max
    if arguments.json:
        # JSON has no infinite number.
        figures = {
            key: "Infinity" if value == math.inf else value
            for key, value in dataclasses.asdict(result).items()
        }
        print(json.dumps(figures | {"passed": passed, "planted": arguments.plant} | model_facts(model)))
    else:
        note_what_ran(model, arguments.device, result.variants)
        for remark in result.notes:
            note(remark)
        _print_figures(result)
        if passed is not None:
            verdict = "passed: the mean is at most" if passed else "FAILED: the mean is above"
            print(f"{verdict} {arguments.max}")
    return 1 if passed is False else 0


def _open_reference(name: str, revision: str | None, device: str, ranks: int) -> LLM | Path:
    path = Path(os.path.expanduser(name))
    if path.is_file() or (path.suffix == ".safetensors" and not path.is_dir()):
        FileSource(path)  # Refuses a bad file before MODEL is loaded.
        return path
    return open_model(name, revision, device=device, ranks=ranks)


def _print_figures(result: Divergence) -> None:
    """In full, since every digit can be reproduced."""
    windows = f", in windows of {result.window}" if result.window < result.positions else ""
    rows = {
        "positions": f"{result.positions}{windows}",
        "mean KL, nats": result.mean,
        "median": result.median,
        "90%": result.p90,
        "99%": result.p99,
        "99.9%": result.p999,
        "max": f"{result.max} at position {result.max_position}",
        "top-1 agreement": f"{result.top1_agreement:.2%}",
        "reference perplexity": result.reference_perplexity,
        "model perplexity": result.perplexity,
    }
    for name, value in rows.items():
        print(f"{name:<22}{value}")
