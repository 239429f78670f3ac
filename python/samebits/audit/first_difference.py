"""Where two runs of the same requests part."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from samebits import _native


def _rows(likeliest: list[list[tuple[int, float]]], *columns: list[float]) -> list[bytes]:
    """The bits of each position's log-probabilities, with any of its likeliest tokens."""
    rows = [struct.pack(f"<{len(row)}f", *row) for row in zip(*columns, strict=True)]
    for index, pairs in enumerate(likeliest):
        rows[index] += b"".join(struct.pack("<if", *pair) for pair in pairs)
    return rows


@dataclass(frozen=True)
class Answer:
    """What the promise covers of a completion."""

    start: int
    """The position of the prompt's last token, whose row gives the first of `tokens`."""
    tokens: list[int]
    logprobs: list[bytes]
    logits_sha256: str
    running_hashes: list[str]
    layer_hashes: list[int]
    prompt_logprobs: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, completion: _native.Completion, prompt_length: int) -> "Answer":
        return cls(
            start=prompt_length - 1,
            tokens=completion.choices
            or completion.tokens,  # Forced tokens would agree whatever the model did.
            logprobs=_rows(completion.top_logprobs, completion.logprobs, completion.sampled_logprobs),
            logits_sha256=completion.logits_sha256,
            running_hashes=completion.running_hashes,
            layer_hashes=completion.layer_hashes,
            prompt_logprobs=_rows(completion.prompt_top_logprobs, completion.prompt_logprobs),
        )


@dataclass(frozen=True)
class Mismatch:
    prompt: int
    position: int
    """In the prompt followed by its answer, from 0."""
    stage: Literal["layer", "logits", "sampling"]
    """The first that differs: a layer's output, the logits, or the token or its log-probabilities."""
    layer: int | None = None


def _first_unequal(one: Sequence[object], other: Sequence[object]) -> int | None:
    if one == other:
        return None
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _in_one_prompt(prompt: int, expected: Answer, got: Answer, layers: int) -> Mismatch | None:
    found = []  # In the order in which a position passes through them.
    for index, (a, b) in enumerate(zip(expected.layer_hashes, got.layer_hashes, strict=False)):
        if a != b and a != 0 and b != 0:  # A reused prefix has no hashes.
            found.append(Mismatch(prompt, index // layers, "layer", index % layers))
            break
    if (row := _first_unequal(expected.running_hashes, got.running_hashes)) is not None:
        found.append(Mismatch(prompt, expected.start + row, "logits"))
    for row in (_first_unequal(expected.tokens, got.tokens), _first_unequal(expected.logprobs, got.logprobs)):
        if row is not None:
            found.append(Mismatch(prompt, expected.start + row, "sampling"))
    if (row := _first_unequal(expected.prompt_logprobs, got.prompt_logprobs)) is not None:
        found.append(Mismatch(prompt, row, "sampling"))
    return min(found, key=lambda difference: difference.position, default=None)


def first_difference(expected: Iterable[Answer], got: Iterable[Answer], layers: int) -> Mismatch | None:
    """Of each prompt's first difference, the earliest in the model: later ones may be its effects."""

    def depth(difference: Mismatch) -> int:
        return layers + (difference.stage == "sampling") if difference.layer is None else difference.layer

    pairs = enumerate(zip(expected, got, strict=False))
    found = [_in_one_prompt(prompt, one, other, layers) for prompt, (one, other) in pairs]
    return min(filter(None, found), key=depth, default=None)
