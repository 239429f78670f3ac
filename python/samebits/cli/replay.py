import argparse
import dataclasses
import json
from pathlib import Path

from samebits.audit.receipt import Receipt
from samebits.audit.replaying import Replay, load_for, replay
from samebits.cli.model import add_common_arguments, model_facts, model_options, note_what_ran, open_model
from samebits.cli.terminal import quoted

SUMMARY = "Confirm a receipt on any device, or name the first position that differs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("receipt", type=Path, metavar="RECEIPT", help="a file from run --receipt or --out")
    parser.add_argument(
        "--model", metavar="MODEL", help="a folder or a Hugging Face id (default: as the receipt names it)"
    )
    parser.add_argument("--quant", choices=["fp8"], help="default: as the receipt says")
    add_common_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    receipt = Receipt.load(arguments.receipt)
    llm = load_for(receipt, arguments.model, **model_options(arguments), load=open_model)
    result, variants = replay(receipt, llm), llm.stats().variants

    generations, tokens = len(receipt.generations), sum(len(each.tokens) for each in receipt.generations)
    if arguments.json:
        counts = {"confirmed": result.confirmed, "generation_count": generations, "token_count": tokens}
        print(json.dumps(counts | dataclasses.asdict(result) | {"variants": variants} | model_facts(llm)))
    else:
        note_what_ran(llm, arguments.device, variants)
        for difference in result.differences:
            print(f"differs: {difference.message}")
        if result.confirmed:
            print(
                f"confirmed: {tokens} tokens" + (f" in {generations} generations" if generations > 1 else "")
            )
        _print_what_was_confirmed(receipt, result)
    return 0 if result.confirmed else 1


def _print_what_was_confirmed(receipt: Receipt, result: Replay) -> None:
    place = (
        f"{quoted(result.model)} at commit {result.commit}"
        if result.commit
        else f"the folder {quoted(result.model)}"
    )
    print(f"weights: {place}, weights_sha256 {result.weights_sha256}")
    if receipt.commit and (receipt.model, receipt.commit) != (result.model, result.commit):
        print(f"unverified: that these are the weights of {quoted(receipt.model)} at commit {receipt.commit}")
    if not result.text_verified and any(result.prompts):
        print("unverified: the text, since the receipt binds no tokenizer. This model's gives what follows")
    for index, (prompt, text) in enumerate(zip(result.prompts, result.texts, strict=True)):
        number = f" {index}" if len(result.texts) > 1 else ""
        if prompt is not None and text is not None:
            print(f"prompt{number}: {quoted(prompt)}\nanswer{number}: {quoted(text)}")
