import argparse
import dataclasses
import json
from pathlib import Path

from samebits.cli.model import add_common_arguments, model_facts, note_what_ran, open_model
from samebits.llm import naming
from samebits.receipt import Receipt
from samebits.replaying import check_arithmetic, device_for, replay

SUMMARY = "Confirm a receipt on any device, or name the first position that differs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("receipt", type=Path, metavar="RECEIPT", help="a file from run --receipt")
    parser.add_argument(
        "--model", metavar="MODEL", help="a folder or a Hugging Face id (default: as the receipt names it)"
    )
    parser.add_argument("--quant", choices=["fp8"], help="default: as the receipt says")
    add_common_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    receipt = Receipt.load(arguments.receipt)
    check_arithmetic(receipt)
    device = device_for(receipt, arguments.device)
    named = arguments.model is not None
    with naming(None if named else "the receipt's model (--model names another)"):
        model = arguments.model if named else receipt.model
        llm = open_model(model, device=device, quant=arguments.quant or receipt.quant)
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
    return 0 if result.confirmed else 1
