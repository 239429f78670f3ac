"""What `samebits run` prints."""

import abc
import argparse
import json
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from samebits.cli.answer import Answer
from samebits.cli.model import model_facts, note, note_what_ran, progress_bar
from samebits.cli.prompts import Entry
from samebits.cli.terminal import for_stdout
from samebits.engine.llm import LLM

_KEYS = ("tokens", "text", "finish", "logits_sha256", "prompt_tokens")
_ON_REQUEST = ("stop_string", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")
_COUNTS = ("reused_tokens", "drafted_tokens", "accepted_tokens")
_ENDINGS = {
    "stop_token": "",
    "stop_string": "; stopped by a stop string",
    "max_tokens": "; stopped by --max-tokens",
    "context_limit": "; stopped by the model's context limit",
}


def _counts(results: Collection[Answer]) -> dict[str, Any]:
    counts = {name: sum(getattr(result, name) for result in results) for name in _COUNTS}
    drafted = counts["drafted_tokens"]
    return counts | {"acceptance": counts["accepted_tokens"] / drafted if drafted else None}


def _table(columns: dict[str, list[Any] | None]) -> list[str]:
    """Of the columns that are there. Nine digits name an f32 exactly."""

    def cell(value: int | float | dict[int, float]) -> str:
        if isinstance(value, dict):
            return " ".join(f"{token}:{logprob:.9g}" for token, logprob in value.items())
        return f"{value:.9g}"

    given = {name: values for name, values in columns.items() if values is not None}
    return ["\t".join(given), *("\t".join(map(cell, row)) for row in zip(*given.values(), strict=True))]


class Output(abc.ABC):
    def __init__(self, llm: LLM, arguments: argparse.Namespace, entries: list[Entry]) -> None:
        self._llm = llm
        self._arguments = arguments
        self._entries = entries

    @abc.abstractmethod
    def showing(self) -> AbstractContextManager[dict[str, Any]]:
        """Gives the callbacks: `on_text` as for `generate`, and `on_result` with an Answer."""

    @abc.abstractmethod
    def finish(self, results: dict[int, Answer], seconds: float) -> None:
        """Takes the generations that finished, by index and in order."""

    def _fields(self, result: Answer) -> dict[str, Any]:
        keys = (*_KEYS, "logprobs", "sampled_logprobs") if self._reports_logprobs(result) else _KEYS
        recorded = result.record.fields()
        fields = {key: recorded[key] for key in (*keys, *_ON_REQUEST) if key in recorded}
        times = {"prompt_seconds": result.prompt_seconds, "tokens_per_second": result.tokens_per_second}
        return fields | times | {"settings": recorded["settings"]} | _counts([result])

    def _print_json(self, fields: dict[str, Any]) -> None:
        print(json.dumps(fields | {"variants": self._llm.stats().variants} | model_facts(self._llm)))

    def _reports_logprobs(self, result: Answer) -> bool:
        return bool(self._arguments.logprobs or result.record.settings.top_logprobs)

    def _logprob_lines(self, result: Answer) -> list[str]:
        record, lines = result.record, []
        if record.prompt_logprobs is not None:
            lines += _table(
                {
                    "prompt_token": record.prompt_tokens[1:],
                    "logprob": record.prompt_logprobs,
                    "top_logprobs": record.prompt_top_logprobs,
                }
            )
        if self._reports_logprobs(result):
            lines += _table(
                {
                    "token": record.tokens,
                    "logprob": record.logprobs,
                    "sampled_logprob": record.sampled_logprobs,
                    "top_logprobs": record.top_logprobs,
                }
            )
        return lines

    def _note_summary(self, summary: str, results: Collection[Answer]) -> None:
        note_what_ran(self._llm, self._arguments.device, self._llm.stats().variants)
        note(summary)
        if self._arguments.draft is not None:
            counts = _counts(results)
            share = "" if counts["acceptance"] is None else f" ({counts['acceptance']:.0%})"
            note("{accepted_tokens} of {drafted_tokens} drafted tokens accepted".format(**counts) + share)


class SingleOutput(Output):
    """Prints the text as it comes."""

    @contextmanager
    def showing(self) -> Iterator[dict[str, Any]]:
        line_is_open = False

        def show(_prompt: int, text: str) -> None:
            nonlocal line_is_open
            line_is_open = not text.endswith("\n")
            print(for_stdout(text), end="", flush=True)

        try:
            yield {} if self._arguments.json else {"on_text": show}
        finally:
            if line_is_open:
                print(flush=True)

    def finish(self, results: dict[int, Answer], seconds: float) -> None:
        if not (result := results.get(0)):
            return
        if self._arguments.json:
            self._print_json(self._fields(result))
            return
        if result.prompt_seconds is None:  # An earlier run made it, so it has not been shown.
            print(for_stdout(result.record.text or ""))
        for line in self._logprob_lines(result):
            print(line)
        speed = f" at {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
        self._note_summary(
            f"{len(result.record.prompt_tokens)} prompt tokens in {result.prompt_seconds or 0:.2f} s, "
            f"{len(result.record.tokens)} generated{speed}{_ENDINGS[result.record.finish]}",
            [result],
        )
        if result.record.settings.temperature > 0:
            note(f"seed {result.record.settings.seed}")
        note(f"logits_sha256 {result.record.logits_sha256}")


class BatchOutput(Output):
    """Prints whole answers in the order of their prompts, so that no option of the engine changes stdout."""

    _printed = 0  # The index of the next answer to print.

    @contextmanager
    def showing(self) -> Iterator[dict[str, Any]]:
        finished: dict[int, Answer] = {}
        # On a terminal, the answers themselves show the progress.
        answers_show = sys.stdout.isatty() and not self._arguments.json
        bar = nullcontext(lambda *_: None) if answers_show else progress_bar("Prompts", in_bytes=False)
        with bar as on_progress:

            def show(index: int, result: Answer) -> None:
                finished[index] = result
                on_progress(len(finished), len(self._entries))
                while not self._arguments.json and self._printed in finished:
                    self._print_answer(self._printed, finished[self._printed])

            on_progress(0, len(self._entries))
            yield {"on_result": show}

    def finish(self, results: dict[int, Answer], seconds: float) -> None:
        made = [result for result in results.values() if result.prompt_seconds is not None]
        generated = sum(len(result.record.tokens) for result in made)
        if self._arguments.json:
            listed = [{"index": i} | self._entries[i].labels | self._fields(r) for i, r in results.items()]
            totals = {"unfinished": len(self._entries) - len(results), "generated_tokens": generated}
            speed = {"seconds": seconds, "tokens_per_second": generated / seconds}
            self._print_json({"results": listed} | totals | speed | _counts(results.values()))
            return
        for index, result in results.items():
            if index >= self._printed:
                self._print_answer(index, result)
        prompt_tokens = sum(len(result.record.prompt_tokens) for result in made)
        unit = "samples" if any("sample" in entry.labels for entry in self._entries) else "prompts"
        earlier = f" ({len(results) - len(made)} of them earlier)" if len(made) < len(results) else ""
        self._note_summary(
            f"{len(results)} of {len(self._entries)} {unit}{earlier} in {seconds:.2f} s: "
            f"{prompt_tokens} prompt tokens ({_counts(results.values())['reused_tokens']} reused), "
            f"{generated} generated at {generated / seconds:.1f} tokens/s",
            results.values(),
        )

    def _print_answer(self, index: int, result: Answer) -> None:
        labels = ", ".join(f"{key} {json.dumps(value)}" for key, value in self._entries[index].labels.items())
        seed = f", seed {result.record.settings.seed}" if result.record.settings.temperature > 0 else ""
        heading = f"== {labels}: {result.record.finish}{seed}, logits_sha256 {result.record.logits_sha256}"
        text = (
            json.dumps(result.record.tokens)
            if result.record.text is None
            else for_stdout(result.record.text.removesuffix("\n"))
        )
        print("\n".join([heading, text, *self._logprob_lines(result)]), flush=True)
        self._printed = index + 1
