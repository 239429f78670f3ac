"""How far a model's predictions lie from a reference's."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from samebits import _native
from samebits.audit.logit_sources import (
    DEFAULT_CHUNK,
    FileSource,
    ModelSource,
    single_stream_engine,
    teacher_forced,
)
from samebits.engine.checks import as_list, token_ids, whole_number
from samebits.engine.llm import LLM
from samebits.errors import InvalidArgument

DEFAULT_POSITIONS = 2047
_MOST_PADDING = 1.05  # A vocabulary that is wider than another by more than this factor is a different one.


@dataclass(frozen=True)
class Divergence:
    """KL(reference || model) in nats, over positions. Position t predicts token t + 1."""

    mean: float
    median: float
    p90: float
    p99: float
    p999: float
    """The 99.9th percentile."""
    max: float
    max_position: int
    top1_agreement: float
    """The share of positions at which both give the same token the largest logit."""
    reference_perplexity: float
    perplexity: float
    positions: int
    window: int
    """The context starts afresh after this many positions."""
    vocabulary: int
    """How many logits of each row were compared."""
    logits_sha256: str
    """Of the model's rows."""
    variants: dict[str, list[str]]
    notes: list[str]
    """Where the measurement is not quite the one that was asked for."""


def kld(
    reference: LLM | str | os.PathLike[str],
    model: LLM,
    text: str | Sequence[int],
    *,
    positions: int = DEFAULT_POSITIONS,
    window: int | None = None,
    chunk: int = DEFAULT_CHUNK,
    on_progress: Callable[[int, int], object] | None = None,
) -> Divergence:
    """Compares the next-token distributions of two models along a text.

    Args:
        reference: A model, or the path of a safetensors file with its `logits` for the text.
        text: A string, or token ids.
        positions: How many to compare, from the start. A shorter text gives fewer.
        window: The most positions in one context, 2,047 by default. Saved logits are a single window.
        chunk: The most tokens in one of the model's passes. It changes no digit.
        on_progress: Called with the positions compared so far, and their total.
    """
    positions, chunk = whole_number("positions", positions, 1), whole_number("chunk", chunk, 1)
    window = None if window is None else whole_number("window", window, 1)
    models = [model, reference] if isinstance(reference, LLM) else [model]
    tokens = _encode(models, text, positions + 1) if isinstance(text, str) else as_list("text", text)
    if len(tokens) < 2:
        raise InvalidArgument(f"the text must have at least 2 tokens, not {len(tokens)}")

    notes: list[str] = []

    def at_most(wanted: int, limit: int, cause: str) -> int:
        if limit < wanted:
            notes.append(cause)
        return min(wanted, limit)

    positions = at_most(positions, len(tokens) - 1, f"the text has only {len(tokens)} tokens")
    context = min(llm.info.context_limit for llm in models)
    short_context = f"the context holds only {context} tokens"
    source: ModelSource | FileSource
    if isinstance(reference, LLM):
        window = at_most(min(window or DEFAULT_POSITIONS, positions), context, short_context)
        source = ModelSource(reference, window)
    else:
        if not Path(reference).is_file():
            raise InvalidArgument(
                f"the reference must be an LLM or a file of logits, not {os.fspath(reference)!r}"
            )
        if window is not None:
            raise InvalidArgument("saved logits are one window, so a window cannot be given")
        source = FileSource(Path(reference))
        positions = at_most(positions, source.rows, f"the saved logits have only {source.rows} rows")
        positions = window = at_most(positions, context, short_context)
        if source.input_ids is None:
            notes.append("the saved logits have no input_ids, so they are taken to be of this text")

    vocabulary = _common_vocabulary(source.vocabulary, model.info.vocabulary, notes)
    ids = token_ids("the text", tokens[: positions + 1], vocabulary)
    engine = single_stream_engine(model, window, min(chunk, window))
    figures, logits_sha256 = _measure(source, engine, model.info.vocabulary, ids, window, on_progress)
    return Divergence(
        mean=figures.mean,
        median=figures.median,
        p90=figures.p90,
        p99=figures.p99,
        p999=figures.p999,
        max=figures.max,
        max_position=figures.max_position,
        top1_agreement=figures.top1_agreement,
        reference_perplexity=figures.reference_perplexity,
        perplexity=figures.perplexity,
        positions=positions,
        window=window,
        vocabulary=vocabulary,
        logits_sha256=logits_sha256,
        variants=engine.stats().variants,
        notes=notes,
    )


def _first_tokens(llm: LLM, text: str, count: int) -> list[int]:
    """Reads little of a long text, but so much more than needed that the cut changes no token."""
    length = 16 * count + 4096
    while len(tokens := llm.encode(text[:length], raw=True)) < 2 * count and length < len(text):
        length *= 2
    return tokens[:count]


def _encode(models: list[LLM], text: str, count: int) -> list[int]:
    readers = [llm for llm in models if llm.has_tokenizer] or models
    first, *others = (_first_tokens(llm, text, count) for llm in readers)
    if any(tokens != first for tokens in others):
        raise InvalidArgument("the two models' tokenizers give the text different tokens")
    return first


def _common_vocabulary(reference: int, model: int, notes: list[str]) -> int:
    common = min(reference, model)
    sizes = f"the reference has {reference} logits a row and the model {model}"
    if max(reference, model) > _MOST_PADDING * common:
        raise InvalidArgument(f"the vocabularies differ by more than padding: {sizes}")
    if reference != model:
        notes.append(f"{sizes}, so only the first {common} count")
    return common


def _measure(
    source: ModelSource | FileSource,
    engine: _native.Engine,
    model_vocabulary: int,
    tokens: list[int],
    window: int,
    on_progress: Callable[[int, int], object] | None,
) -> tuple[_native.Divergence, str]:
    meter = _native.DivergenceMeter()
    digest = hashlib.sha256()
    done, total = 0, len(tokens) - 1

    def compare(logits: bytes) -> None:
        nonlocal done
        rows = len(logits) // (4 * model_vocabulary)
        meter.add(source.read(rows), logits, tokens[done + 1 : done + 1 + rows])
        digest.update(logits)
        done += rows
        if on_progress:
            on_progress(done, total)

    for start in range(0, total, window):
        part = tokens[start : start + window + 1]
        source.start(part)
        engine.complete([teacher_forced(part, compare)])
    return meter.result(), digest.hexdigest()
