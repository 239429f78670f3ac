"""The options of `samebits run` that say what to generate."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from samebits.cli.files import read_text
from samebits.cli.model import positive
from samebits.cli.prompts import Entry
from samebits.engine.request import Request, is_conversation
from samebits.engine.settings import Settings
from samebits.errors import InvalidArgument, naming

_PLAIN = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "top_logprobs", "prompt_logprobs", "stop")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_IN_JSON = ("logit_bias", "json_schema", "tools", "template_options")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("settings, which a line of JSON may override").add_argument
    add("--max-tokens", type=positive, default=64, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, which keeps all")
    add("--top-p", type=float, default=1, metavar="P", help="default: 1, which keeps all")
    add("--min-p", type=float, default=0, metavar="P", help="default: 0, which keeps all")
    add("--seed", type=int, metavar="N", help="the same for every prompt (default: each draws its own)")
    add("--n", type=positive, metavar="N", help="samples of each prompt (default: 1)")
    add("--repetition-penalty", type=float, default=1, metavar="X", help="default: 1, which is none")
    add("--presence-penalty", type=float, default=0, metavar="X", help="from -2 to 2 (default: 0)")
    add("--frequency-penalty", type=float, default=0, metavar="X", help="from -2 to 2 (default: 0)")
    add("--logit-bias", metavar="JSON|FILE", help='what to add to logits, by id: {"504": -100}')
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="do not stop at the model's end-of-sequence tokens")
    add("--json-schema", metavar="JSON|FILE", help="answer with JSON that keeps to this schema")
    add("--grammar", type=Path, metavar="FILE", help="keep to this grammar, in llguidance's Lark")
    add("--top-logprobs", type=int, default=0, metavar="N", help="report the likeliest tokens, up to 20")
    add("--prompt-logprobs", action="store_true", help="report the prompt's log-probabilities")
    add("--system", metavar="TEXT", help="the system message of each prompt that has none")
    add("--tools", metavar="JSON|FILE", help="a list of the functions that the model may call")
    add("--template-options", metavar="JSON|FILE", help='for the chat template: {"enable_thinking": false}')
    add("--cache-salt", metavar="TEXT", help="only prompts with equal salts share cached prefixes")


def files_of(arguments: argparse.Namespace) -> dict[str, Path]:
    """Those that the settings are read from, by the option's name."""
    given = {name: getattr(arguments, name) for name in _IN_JSON}
    files = {name: Path(text) for name, text in given.items() if text is not None and not _is_json(text)}
    return files | ({"grammar": arguments.grammar} if arguments.grammar else {})


def settings_of(arguments: argparse.Namespace) -> Settings:
    """Without the stop tokens, which are the model's."""
    bias = _json(arguments, "logit_bias")
    return Settings(
        **{name: getattr(arguments, name) for name in (*_PLAIN, *_PENALTIES)},
        seed=arguments.seed or 0,
        logit_bias={} if bias is None else bias,
        json_schema=_json(arguments, "json_schema"),
        grammar=read_text(arguments.grammar) if arguments.grammar else None,
    )


def samples_of(entries: list[Entry], arguments: argparse.Namespace) -> list[Entry]:
    """An entry for each sample of each prompt, with the options that are no settings filled in."""
    given = {name: _json(arguments, name) for name in ("tools", "template_options")}
    given |= {"n": arguments.n, "raw": arguments.raw or None, "cache_salt": arguments.cache_salt}
    samples = []
    for entry in entries:
        with naming(entry.request.name):
            request = _with_system(entry.request.or_else(**given), arguments.system)
            count = request.samples()
        request = dataclasses.replace(request, n=None) if count > 1 else request
        samples += [Entry(request, entry.labels | ({"sample": i} if count > 1 else {})) for i in range(count)]
    return samples


def _with_system(request: Request, system: str | None) -> Request:
    if system is None:
        return request
    messages: Any = request.prompt
    if isinstance(messages, str) and not request.raw:
        messages = [{"role": "user", "content": messages}]
    if not is_conversation(messages):
        raise InvalidArgument("--system needs the chat template, which raw text and ids skip")
    if messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": system}, *messages]
    return dataclasses.replace(request, prompt=messages)


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _json(arguments: argparse.Namespace, name: str) -> Any:
    if (text := getattr(arguments, name)) is None:
        return None
    with naming(f"--{name.replace('_', '-')}"):
        text = text if _is_json(text) else read_text(Path(text))
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"not valid JSON: {error}") from error
