"""Log-probabilities in OpenAI's two forms."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from samebits.engine.results import Generation
from samebits.engine.streams import Update
from samebits.server.served_model import ServedModel

Row = tuple[int, float | None, dict[int, float]]
"""A token, its log-probability, and the likeliest tokens with theirs."""

_IMPOSSIBLE = -9999.0  # JSON has no infinity.


def rows_of(source: Generation | Update) -> Iterator[Row]:
    return zip(source.tokens, source.logprobs, source.top_logprobs or itertools.repeat({}), strict=False)


def prompt_rows_of(generation: Generation) -> Iterator[Row]:
    first, *rest = generation.prompt_tokens
    yield first, None, {}
    tops: Iterable[dict[int, float]] = generation.prompt_top_logprobs or itertools.repeat({})
    yield from zip(rest, generation.prompt_logprobs or [], tops, strict=False)


def _finite(logprob: float) -> float:
    return _IMPOSSIBLE if logprob == -float("inf") else logprob


def _bytes_of(model: ServedModel, token: int) -> bytes:
    return model.llm.token_bytes(token) if model.llm.has_tokenizer else b""


def _spelling(model: ServedModel, token: int) -> str:
    """Tokens are keys in the older form, so no two may turn into the same U+FFFD or empty text."""
    content = _bytes_of(model, token)
    try:
        return content.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def chat_logprobs(model: ServedModel, rows: Iterator[Row]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        assert logprob is not None
        content = list(_bytes_of(model, token))
        return {"token": _spelling(model, token), "logprob": _finite(logprob), "bytes": content}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
        for token, logprob, top in rows
    ]
    return {"content": content, "refusal": None}


def width_of(model: ServedModel, token: int) -> int:
    """How many characters of a text start in this token."""
    content = _bytes_of(model, token)
    return 0 if not content or model.is_special(token) else sum(byte & 0xC0 != 0x80 for byte in content)


def completion_logprobs(model: ServedModel, rows: Sequence[Row], offsets: list[int]) -> dict[str, Any]:
    def alternatives(top: dict[int, float]) -> dict[str, float]:
        spelled: dict[str, float] = {}
        for token, logprob in top.items():  # A byte token can have a letter's spelling. The likelier stays.
            spelled.setdefault(_spelling(model, token), _finite(logprob))
        return spelled

    return {
        "tokens": [_spelling(model, token) for token, _, _ in rows],
        "token_logprobs": [None if logprob is None else _finite(logprob) for _, logprob, _ in rows],
        "top_logprobs": [
            None if logprob is None else alternatives(top | {token: logprob}) for token, logprob, top in rows
        ],
        "text_offset": offsets,
    }
