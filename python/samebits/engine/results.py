"""What an LLM's calls give back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samebits import _native
from samebits.engine.request import Job
from samebits.engine.settings import Settings
from samebits.errors import Error, InvalidArgument
from samebits.text.answer_text import WholeAnswer
from samebits.text.conversation import Conversation

Selections = list[list[list[int]]]


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    """The generated ids, the stop token included."""
    text: str | None
    """None if the model has no tokenizer."""
    finish: str
    """Why it ended: "stop_token", "stop_string", "max_tokens" or "context_limit"."""
    logits_sha256: str | None
    """Of the f32 rows of logits that the tokens were chosen from. None without `hash_logits`."""
    prompt_tokens: list[int]
    prompt_seconds: float
    """From submission until the first token."""
    tokens_per_second: float | None
    """From the first token to the last; None if they are the same."""
    variants: dict[str, list[str]]
    """For each op, the variants that the LLM has run so far."""
    settings: Settings
    logprobs: list[float]
    """Of each token, before any setting."""
    sampled_logprobs: list[float]
    """After them all."""
    experts: Selections | None
    """On request: [position][sparse layer][slot], for the prompt and all of the tokens but the last."""
    blocks: Selections | None
    """On request, likewise: [position][indexed layer], the blocks that sparse attention chose, ascending."""
    running_hashes: list[str]
    """For each token, the SHA-256 of the rows of logits up to its own."""
    reused_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    weights_version: int
    """The LLM's, when this was generated."""
    stop_string: str | None = None
    """The one that ended it. `text` stops before it, and `tokens` with the one that completed it."""
    top_logprobs: list[dict[int, float]] | None = None
    """On request: for each token, the likeliest ones in its place, in order, with values as in `logprobs`."""
    prompt_logprobs: list[float] | None = None
    """On request: of each token of the prompt but the first."""
    prompt_top_logprobs: list[dict[int, float]] | None = None
    """If both were requested."""
    conversation: Conversation | None = None
    """What the chat template was given, if the prompt had messages, tools or template options."""


@dataclass(frozen=True)
class Score:
    """Its fields mean what Generation's do."""

    tokens: list[int]
    """Those that were scored."""
    logprobs: list[float]
    sampled_logprobs: list[float]
    experts: Selections | None
    blocks: Selections | None
    logits_sha256: str | None


@dataclass(frozen=True)
class RunReport:
    logits_sha256: str
    variants: dict[str, list[str]]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in `generate`."""

    results: Sequence[Generation | None] = ()
    """For each prompt, its generation if it had finished."""


class InvalidLogits(Error):
    """A row of logits held NaN or +infinity, or nothing but -infinity."""

    results: Sequence[Generation | Score | None] = ()
    """The rest of the batch, with None for each sequence that failed."""


def _selections(flat: list[int], layers: int, slots: int) -> Selections | None:
    """None if nothing was recorded."""
    if not flat:
        return None
    lists = [[id_ for id_ in flat[first : first + slots] if id_ >= 0] for first in range(0, len(flat), slots)]
    return [lists[first : first + layers] for first in range(0, len(lists), layers)]


def _experts(completion: _native.Completion, info: _native.ModelInfo) -> Selections | None:
    return _selections(completion.experts, info.sparse_layers, info.experts_per_token)


def _blocks(completion: _native.Completion, info: _native.ModelInfo) -> Selections | None:
    return _selections(completion.blocks, info.indexed_layers, info.blocks_per_token)


def requested_logprobs(completion: _native.Completion, settings: Settings) -> dict[str, Any]:
    """By their names in a Generation."""
    fields: dict[str, Any] = {}
    if settings.top_logprobs:
        fields["top_logprobs"] = list(map(dict, completion.top_logprobs))
    if settings.prompt_logprobs:
        fields["prompt_logprobs"] = completion.prompt_logprobs
    if settings.top_logprobs and settings.prompt_logprobs:
        fields["prompt_top_logprobs"] = list(map(dict, completion.prompt_top_logprobs))
    return fields


def generation_of(
    job: Job,
    completion: _native.Completion,
    info: _native.ModelInfo,
    answer: WholeAnswer,
    variants: dict[str, list[str]],
    weights_version: int,
) -> Generation:
    tokens, seconds = completion.tokens, completion.decode_seconds
    return Generation(
        tokens=tokens,
        text=answer.text,
        finish=completion.finish.name,
        logits_sha256=completion.logits_sha256 or None,
        prompt_tokens=job.prompt,
        prompt_seconds=completion.prompt_seconds,
        tokens_per_second=(len(tokens) - 1) / seconds if len(tokens) > 1 and seconds else None,
        variants=variants,
        settings=job.settings,
        logprobs=completion.logprobs,
        sampled_logprobs=completion.sampled_logprobs,
        experts=_experts(completion, info),
        blocks=_blocks(completion, info),
        running_hashes=completion.running_hashes,
        reused_tokens=completion.reused_tokens,
        drafted_tokens=completion.drafted_tokens,
        accepted_tokens=completion.accepted_tokens,
        weights_version=weights_version,
        stop_string=answer.stop_string,
        conversation=job.conversation,
        **requested_logprobs(completion, job.settings),
    )


def _valid_rows(completion: _native.Completion) -> int:
    logprobs = completion.logprobs
    return next((row for row, logprob in enumerate(logprobs) if math.isnan(logprob)), len(logprobs))


def _score(completion: _native.Completion, info: _native.ModelInfo) -> Score | None:
    if _valid_rows(completion) < len(completion.tokens):
        return None
    return Score(
        tokens=completion.tokens,
        logprobs=completion.logprobs,
        sampled_logprobs=completion.sampled_logprobs,
        experts=_experts(completion, info),
        blocks=_blocks(completion, info),
        logits_sha256=completion.logits_sha256 or None,
    )


def scores_of(
    jobs: Sequence[Job], completions: Sequence[_native.Completion], info: _native.ModelInfo
) -> list[Score]:
    """Raises InvalidLogits for the first that has none."""
    scores = [_score(completion, info) for completion in completions]
    for job, completion, score in zip(jobs, completions, scores, strict=True):
        if score is None:
            error = failure_of(job, _valid_rows(completion))
            vars(error)["results"] = scores
            raise error
    return [score for score in scores if score]


def failure_of(job: Job, valid_rows: int) -> Error:
    """Why no token could be chosen from the row after those."""
    name, position = f"{job.name}: " if job.name else "", len(job.prompt) + valid_rows - 1
    if job.guide and job.guide.failure:
        kind = "json_schema" if job.settings.grammar is None else "grammar"
        return InvalidArgument(
            f"{name}{kind} cannot be enforced after {valid_rows} tokens: {job.guide.failure}"
        )
    return InvalidLogits(
        f"{name}the logits at position {position} hold NaN or infinity: the weights are damaged, or overflow"
    )
