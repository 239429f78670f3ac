import argparse
import dataclasses
import json

from samebits.cli.model import add_model_arguments, load_model, model_facts, note, note_what_ran, positive
from samebits.llm import LLM, Generation

SUMMARY = "Generate an answer to a prompt."

_ENDINGS = {
    "stop_token": "",
    "max_tokens": "; stopped by --max-tokens",
    "context_limit": "; stopped by the model's context limit",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the user's message")
    parser.add_argument("--max-tokens", type=positive, default=64, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--raw", action="store_true", help="continue TEXT as it stands, without the chat template"
    )
    add_model_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    llm = load_model(arguments)
    if arguments.json:
        [result] = llm.generate(arguments.prompt, arguments.max_tokens, raw=arguments.raw)
        print(json.dumps(dataclasses.asdict(result) | model_facts(llm)))
        return 0
    result = _stream(llm, arguments)
    note_what_ran(llm, arguments.device, result.variants)
    speed = f" at {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
    note(
        f"{len(result.prompt_tokens)} prompt tokens in {result.prompt_seconds:.2f} s, "
        f"{len(result.tokens)} generated{speed}{_ENDINGS[result.finish]}"
    )
    note(f"logits_sha256 {result.logits_sha256}")
    return 0


def _stream(llm: LLM, arguments: argparse.Namespace) -> Generation:
    line_is_open = False

    def show(_prompt: int, text: str) -> None:
        nonlocal line_is_open
        line_is_open = not text.endswith("\n")
        print(text, end="", flush=True)

    try:
        return llm.generate(arguments.prompt, arguments.max_tokens, raw=arguments.raw, on_text=show)[0]
    finally:
        if line_is_open:
            print(flush=True)
