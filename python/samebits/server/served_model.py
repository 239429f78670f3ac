"""The model as the routes see it. Any thread may use it, and none waits for a step."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from samebits.audit.fingerprint import fingerprint
from samebits.audit.receipt import Receipt, Record
from samebits.engine.llm import LLM
from samebits.engine.request import Request
from samebits.engine.results import Generation
from samebits.errors import Error
from samebits.server.bodies import GenerationBody
from samebits.server.refusal import Refusal
from samebits.server.reply_parser import reasoning_marks_of
from samebits.server.tool_formats import tool_format_of

_SAMPLING = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
}


class ServedModel:
    def __init__(self, llm: LLM, name: str, max_length: Callable[[], int]) -> None:
        self.llm, self.name = llm, name
        self.max_length = max_length
        """Of a prompt with its answer. Where the cache bounds it, it follows the GPU's free memory."""
        self.fingerprint = f"fp_{fingerprint(llm)[:32]}"
        self.template = (llm.chat_template if llm.has_tokenizer else None) or ""
        self.reasoning_marks = reasoning_marks_of(self.template)
        self.tool_format = tool_format_of(self.template)
        self._defaults: dict[str, Any] = {"temperature": 1.0} | llm.sampling_defaults  # OpenAI's is 1.
        self._stop_tokens = llm.stop_tokens
        self._receipt = Receipt.of_records(llm, [])
        self._created = int(time.time())
        if llm.has_tokenizer:
            self._warm_up()

    def _warm_up(self) -> None:
        """Each of these builds a copy of the tokenizer on first use, which would hold up every stream."""
        text = "a" + self.llm.decode(self._stop_tokens, show_special=True)
        for action in (
            lambda: self.llm.encode_plain(text),
            lambda: self.llm.encode_chat([{"role": "user", "content": text}]),
            lambda: self.llm.prepare(Request([0], json_schema={"type": "object"})),
        ):
            with contextlib.suppress(Error):  # A request that needs it will get the same refusal.
                action()

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            cause = f"this server has {self.name!r}, not {name!r}"
            raise Refusal(cause, HTTPStatus.NOT_FOUND, param="model", code="model_not_found")

    def card(self) -> dict[str, Any]:
        fields = {"id": self.name, "object": "model", "created": self._created, "owned_by": "samebits"}
        return fields | {"max_model_len": self.max_length()}

    def request(self, body: GenerationBody, prompt: Any, **own: Any) -> Request:
        """With the settings that both kinds of completion have."""
        sampling = self._defaults | body.model_dump(include=_SAMPLING, exclude_none=True)
        if body.top_k is not None:
            sampling["top_k"] = max(body.top_k, 0)
        return Request(
            prompt,
            **sampling,
            n=body.n,
            seed=None if body.seed is None else body.seed % 2**64,
            logit_bias=body.logit_bias,
            stop=body.stop,
            stop_tokens=sorted({*body.stop_token_ids, *([] if body.ignore_eos else self._stop_tokens)}),
            cache_salt=body.cache_salt,
            **own,
        )

    def is_special(self, token: int) -> bool:
        """Whether an answer's text leaves it out."""
        return not self.llm.decode([token, token])

    def receipt(self, generations: Sequence[Generation]) -> dict[str, Any]:
        records = [Record.of(self.llm, each) for each in generations]
        return dataclasses.replace(self._receipt, generations=records).fields()
