"""A request that has passed its checks: its jobs, and how to word their results."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, Protocol

from pydantic_core import to_json

from samebits.engine.request import Job
from samebits.engine.results import Generation
from samebits.engine.streams import Update
from samebits.server.bodies import GenerationBody
from samebits.server.engine_thread import Updates
from samebits.server.served_model import ServedModel

Fields = dict[str, Any]
DONE = b"data: [DONE]\n\n"


class Choice(Protocol):
    job: Job

    def whole(self, generation: Generation) -> Fields: ...

    def piece(self, update: Update) -> Fields:
        """A chunk's choice."""


def event(fields: Fields) -> bytes:
    return b"data: %b\n\n" % to_json(fields)


def finish_reason(generation: Generation) -> str:
    return "stop" if generation.finish in ("stop_token", "stop_string") else "length"


class Plan:
    def __init__(
        self, model: ServedModel, body: GenerationBody, choices: Sequence[Choice], is_chat: bool
    ) -> None:
        self.body = body
        self.jobs = [choice.job for choice in choices]
        self._model, self._choices = model, choices
        self._counts = [0] * len(choices)
        self._results: dict[int, Generation] = {}
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if is_chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }

    @property
    def is_finished(self) -> bool:
        return len(self._results) == len(self._choices)

    @property
    def generations(self) -> list[Generation]:
        return [generation for _, generation in sorted(self._results.items())]

    def keep(self, updates: Updates) -> None:
        for index, update in updates:
            if update.result:
                self._results[index] = update.result

    def whole(self) -> bytes:
        choices = []
        for index, generation in enumerate(self.generations):
            choices.append(self._finished(index, self._choices[index].whole(generation), generation, True))
        return to_json(self._head | {"choices": choices, "usage": self._usage()} | self._receipt())

    def chunks(self, updates: Updates) -> bytes:
        """One for each update, even if it has no text yet, so that clients can time the tokens."""
        events = []
        for index, update in updates:
            choice = self._choices[index].piece(update)
            fields = {
                **self._head,
                "choices": [self._finished(index, choice, update, not self._counts[index])],
            }
            if self.body.stream_options.continuous_usage_stats:
                fields["usage"] = self._usage()
            events.append(event(fields))
        return b"".join(events)

    def last_chunks(self) -> bytes:
        usage = {"usage": self._usage()} if self.body.stream_options.include_usage else {}
        extras = usage | self._receipt()
        return (event(self._head | {"choices": []} | extras) if extras else b"") + DONE

    def _finished(self, index: int, choice: Fields, source: Generation | Update, is_first: bool) -> Fields:
        tokens = source.tokens if self.body.max_tokens != 0 else []
        self._counts[index] += len(tokens)
        choice["index"] = index
        if self.body.return_token_ids:
            choice["token_ids"] = tokens
            if self.body.wants_logprobs:
                choice["sampled_logprobs"] = source.sampled_logprobs[: len(tokens)]
            if is_first:
                choice["prompt_token_ids"] = self.jobs[index].prompt
        return choice

    def _usage(self) -> Fields:
        """A prompt counts once, however many samples it has."""
        firsts = range(0, len(self.jobs), self.body.n)
        prompt, completion = sum(len(self.jobs[index].prompt) for index in firsts), sum(self._counts)
        cached = sum(self._results[index].reused_tokens for index in firsts if index in self._results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _receipt(self) -> Fields:
        return {"receipt": self._model.receipt(self.generations)} if self.body.receipt else {}
