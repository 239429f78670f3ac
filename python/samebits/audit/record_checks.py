"""Holds one generation of a receipt to what the model gives. Each check finds its first difference."""

import math
from typing import Any, NamedTuple

from samebits import _native
from samebits.audit.receipt import Record
from samebits.engine.llm import LLM
from samebits.engine.results import requested_logprobs
from samebits.errors import InvalidArgument
from samebits.text.answer_text import WholeAnswer
from samebits.text.text_stream import shared_length


class Found(NamedTuple):
    position: int
    kind: str
    cause: str


def _is_same(claimed: Any, true: Any) -> bool:
    """They are f32s. The tolerance is far below their spacing, and only allows for how JSON was parsed."""
    if isinstance(true, dict):
        return list(claimed) == list(true) and all(map(_is_same, claimed.values(), true.values()))
    return math.isclose(claimed, true, rel_tol=1e-12) or (math.isnan(claimed) and math.isnan(true))


def conversation_difference(record: Record, model: LLM) -> Found | None:
    if record.conversation is None:
        return None
    suspects = "they were edited, or the model has another chat template"
    try:
        if model._encode_conversation(record.conversation) == record.prompt_tokens:
            return None
    except InvalidArgument as refusal:
        suspects += f": {refusal}"
    return Found(
        0, "messages", f"the messages, tools and template options do not give prompt_tokens: {suspects}"
    )


def token_difference(
    record: Record, completion: _native.Completion, answer: WholeAnswer, context_limit: int
) -> Found | None:
    hashes, choices, settings = completion.running_hashes, completion.choices, record.settings
    logprobs = [
        (record.logprobs, completion.logprobs),
        (record.sampled_logprobs, completion.sampled_logprobs),
    ]
    finish = None
    for position, (token, digest) in enumerate(zip(record.tokens, record.running_hashes, strict=True)):
        if finish:
            return Found(
                position, "finish", f"the receipt goes on, but these settings have ended it by {finish}"
            )
        if position == len(hashes):
            return Found(position, "token", "these settings allow no token here: they were edited")
        if not hashes[position].startswith(digest):
            suspects = "the hash was edited" if position else "the prompt or the hash was edited"
            return Found(position, "logits", f"the logits differ: {suspects}, or other arithmetic made them")
        if choices[position] != token:
            cause = f"the receipt has token {token}, but the model chooses {choices[position]}"
            return Found(position, "token", f"{cause}: the token or the sampling settings were edited")
        if not all(
            claimed is None or _is_same(claimed[position], true[position]) for claimed, true in logprobs
        ):
            return Found(
                position, "logprob", "a log-probability differs: it or the sampling settings were edited"
            )
        if token in settings.stop_tokens:
            finish = "stop_token"
        elif position + 1 == settings.max_tokens:
            finish = "max_tokens"
        elif len(record.prompt_tokens) + position == context_limit:
            finish = "context_limit"
        # Text that a later token could have changed counts only if none could follow.
        if answer.stop_string and position + 1 == answer.tokens and (finish or not answer.was_unfinished):
            finish = "stop_string"
    last = len(record.tokens) - 1
    if finish != record.finish:
        truth = f"end it by {finish}" if finish else "go on"
        return Found(last, "finish", f"the receipt ends by {record.finish}, but these settings {truth}")
    if record.stop_string != answer.stop_string:
        return Found(last, "finish", "stop_string is not the one that ends the text: it was edited")
    if completion.logits_sha256 != record.logits_sha256:
        return Found(last, "logits", "logits_sha256 is not the hash of the logits up to here: it was edited")
    return None


def requested_difference(record: Record, completion: _native.Completion) -> Found | None:
    """In the log-probabilities that a generation has only on request."""
    requested = requested_logprobs(completion, record.settings)
    for key in ("top_logprobs", "prompt_logprobs", "prompt_top_logprobs"):
        claimed, true = getattr(record, key), requested.get(key)
        if claimed is None and true is None:
            continue
        if claimed is None or true is None or len(claimed) != len(true):
            return Found(0, "logprob", f"{key} is not what the settings ask for: it or they were edited")
        for index, pair in enumerate(zip(claimed, true, strict=True)):
            if not _is_same(*pair):
                position = index if key == "top_logprobs" else 0
                return Found(position, "logprob", f"entry {index} of {key} differs: it was edited")
    return None


def text_difference(record: Record, prompt: str | None, answer: WholeAnswer) -> Found | None:
    for key, claimed, true in (
        ("prompt_text", record.prompt_text, prompt),
        ("text", record.text, answer.text),
    ):
        if claimed is not None and claimed != true:
            same = shared_length(claimed, true or "")
            return Found(
                0, "text", f"{key} is not what the tokens say, from character {same} on: it was edited"
            )
    return None
