import argparse
import json
from pathlib import Path

from samebits.cli.files import logits_header, read_input_ids
from samebits.cli.model import (
    add_model_arguments,
    load_model,
    model_facts,
    note_what_ran,
    positive,
    progress_bar,
)
from samebits.errors import InvalidArgument
from samebits.files.replacing import replacing

SUMMARY = "Write the logits that follow each token of a sequence."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens", required=True, type=Path, metavar="FILE", help="a safetensors or JSON file with input_ids"
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="FILE",
        help="a safetensors file for logits, f32 [T, vocabulary]",
    )
    parser.add_argument(
        "--chunk",
        type=positive,
        metavar="N",
        help="the most tokens in one pass, which changes no bit (default: 2048 on a GPU, 512 on the CPU)",
    )
    add_model_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    tokens = read_input_ids(arguments.tokens)
    if arguments.out.exists() and arguments.out.samefile(arguments.tokens):
        raise InvalidArgument(f"--out would overwrite the tokens in {arguments.tokens}")
    with replacing(arguments.out) as file:
        llm = load_model(arguments, streams=1, chunk=arguments.chunk)
        shape = [len(tokens), llm.info.vocabulary]
        header_bytes = file.write(logits_header(*shape))
        with progress_bar("Tokens", in_bytes=False) as on_progress:

            def write(rows: bytes) -> None:
                file.write(rows)
                on_progress((file.tell() - header_bytes) // (4 * llm.info.vocabulary), len(tokens))

            report = llm.logits(tokens, write)

    if arguments.json:
        result = {"out": str(arguments.out), "shape": shape, "logits_sha256": report.logits_sha256}
        print(json.dumps(result | {"variants": report.variants} | model_facts(llm)))
    else:
        note_what_ran(llm, arguments.device, report.variants)
        print(f"logits_sha256 {report.logits_sha256}")
    return 0
