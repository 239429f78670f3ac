from dataclasses import dataclass
from typing import Self

from samebits.audit.receipt import Record
from samebits.engine.llm import LLM
from samebits.engine.results import Generation


@dataclass(frozen=True)
class Answer:
    """What `run` keeps of a generation. Of one that an earlier run made, it has only the record."""

    record: Record
    prompt_seconds: float | None = None
    tokens_per_second: float | None = None
    reused_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def of(cls, llm: LLM, made: Generation) -> Self:
        counts = made.reused_tokens, made.drafted_tokens, made.accepted_tokens
        return cls(Record.of(llm, made), made.prompt_seconds, made.tokens_per_second, *counts)
