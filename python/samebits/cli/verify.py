import argparse
import dataclasses
import json

from samebits.audit.verification import (
    DEFAULT_MAX_TOKENS,
    DEFAULT_PROMPT_TOKENS,
    ModeResult,
    Verification,
    verify,
)
from samebits.audit.verify_prompts import COUNT
from samebits.cli.model import (
    add_model_arguments,
    load_model,
    model_facts,
    note_what_ran,
    open_model,
    positive,
    progress_bar,
)
from samebits.engine.llm import CPU_PROFILE, MTP

SUMMARY = "Check that a model gives the same bits however it is run."

_ROW = "{:<16}{:<14}{:<14}{:<15}{}"
_HASH_DIGITS = 12
_STATUSES = {"baseline": "baseline", "same": "same", "differs": "DIFFERS", "not_exercised": "not exercised"}


def _cpu_prompts(text: str) -> int:
    if not text.isdecimal() or int(text) > COUNT:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to {COUNT}, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt-tokens",
        type=positive,
        metavar="N",
        help=f"the length of the longest prompt (default: {DEFAULT_PROMPT_TOKENS}, or more for QSA)",
    )
    parser.add_argument(
        "--max-tokens",
        type=positive,
        default=DEFAULT_MAX_TOKENS,
        metavar="N",
        help="the length of the longest answer (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="picks the prompts (default: 0)")
    parser.add_argument(
        "--draft-model", metavar="MODEL", help="the model that drafts (default: MODEL itself)"
    )
    parser.add_argument("--draft", choices=[MTP], help="also check drafts by the checkpoint's draft head")
    parser.add_argument(
        "--cpu-prompts",
        type=_cpu_prompts,
        default=COUNT,
        metavar="N",
        help="how many prompts the CPU repeats after a GPU or ranks; 0 for none (default: %(default)s)",
    )
    parser.add_argument(
        "--plant", choices=["batch_rounding"], help="give MODEL a fault, to see the check fail"
    )
    add_model_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    llm = load_model(arguments, fault=arguments.plant, draft=arguments.draft)
    draft = (
        None
        if arguments.draft_model is None
        else open_model(arguments.draft_model, device=llm.info.device, ranks=llm.ranks)
    )
    cpu_model = None
    if (
        (llm.info.device != "cpu" or llm.ranks > 1)
        and llm.info.profile == CPU_PROFILE
        and arguments.cpu_prompts
    ):
        cpu_model = open_model(
            llm.source,
            device="cpu",
            quant=llm.quant,
            cache=llm.cache,
            numerics=llm.numerics,
            fault=arguments.plant,
        )
    with progress_bar("Tokens", in_bytes=False) as on_progress:
        result = verify(
            llm,
            prompt_tokens=arguments.prompt_tokens,
            max_tokens=arguments.max_tokens,
            seed=arguments.seed,
            draft_model=draft,
            cpu_model=cpu_model,
            cpu_prompts=arguments.cpu_prompts,
            on_progress=on_progress,
        )

    if arguments.json:
        facts = {"logits_sha256": result.modes[0].logits_sha256, "planted": arguments.plant}
        print(json.dumps(dataclasses.asdict(result) | facts | model_facts(llm)))
    else:
        note_what_ran(llm, arguments.device, result.variants)
        print(_ROW.format("mode", "tokens", "logits", "result", "evidence"))
        for mode in result.modes:
            print(_row(mode))
        print(f"\n{_verdict(result)}")
    return 0 if result.passed else 1


def _row(mode: ModeResult) -> str:
    name = f"{mode.name}, first {mode.prompts}" if 0 < mode.prompts < COUNT else mode.name
    tokens, logits = ((digest or "-")[:_HASH_DIGITS] for digest in (mode.tokens_sha256, mode.logits_sha256))
    return _ROW.format(name, tokens, logits, _STATUSES[mode.status], _place(mode) or mode.evidence)


def _place(mode: ModeResult) -> str:
    if not (difference := mode.difference):
        return ""
    stage = f"layer {difference.layer}" if difference.stage == "layer" else difference.stage
    place = f"{stage}, position {difference.position} of prompt {difference.prompt}"
    return place if mode.traced else f"{place}; gone when layers were traced"


def _verdict(result: Verification) -> str:
    differing, same, idle = (
        [mode for mode in result.modes if mode.status == status]
        for status in ("differs", "same", "not_exercised")
    )
    if differing:
        count = f"{len(differing)} of {len(differing) + len(same)}"
        return f"FAILED: {count} modes differ from solo. First, {differing[0].name}: {_place(differing[0])}."
    unchecked = f" Not exercised: {', '.join(mode.name for mode in idle)}." if idle else ""
    return f"passed: {len(same)} modes have the bits of solo.{unchecked}"
