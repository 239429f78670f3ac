"""Where a comparison gets its teacher-forced logits: a model, or a saved file.

A source is given a window's tokens with `start`. `read` then gives its next rows, as little-endian f32.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from samebits import _native
from samebits.engine.llm import LLM
from samebits.errors import InvalidArgument

# A pass's logits are all in memory at once, and are far wider than its activations.
DEFAULT_CHUNK = 128


def single_stream_engine(llm: LLM, window: int, chunk: int) -> _native.Engine:
    return llm._engine(max_streams=1, chunk=chunk, cache_tokens=window, reuse_prefixes=False, graphs=False)


def teacher_forced(tokens: Sequence[int], on_rows: Callable[[bytes], object]) -> _native.Request:
    """Gives a row for every token but the last."""
    return _native.Request(
        tokens[:1], forced=tokens[1:], max_tokens=len(tokens) - 1, hash_logits=False, on_logits=on_rows
    )


class ModelSource:
    """Steps a model only as far as its rows are asked for."""

    def __init__(self, llm: LLM, window: int) -> None:
        self.vocabulary = llm.info.vocabulary
        self._engine = single_stream_engine(llm, window, DEFAULT_CHUNK)
        self._pending = bytearray()

    def start(self, tokens: Sequence[int]) -> None:
        self._engine.submit(teacher_forced(tokens, self._pending.extend))

    def read(self, rows: int) -> bytes:
        size = 4 * self.vocabulary * rows
        while len(self._pending) < size and not self._engine.idle():
            self._engine.step()
        content = bytes(memoryview(self._pending)[:size])
        del self._pending[:size]
        return content


class FileSource:
    """The `logits` of one sequence in a safetensors file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = _native.SavedLogits(path)
        self._rows_read = 0
        self.rows = self._saved.rows
        self.vocabulary = self._saved.vocabulary
        self.input_ids = self._saved.input_ids
        if self.input_ids is not None and len(self.input_ids) - self.rows not in (0, 1):
            raise InvalidArgument(
                f"{path} has {self.rows} rows of logits for {len(self.input_ids)} input_ids"
            )

    def start(self, tokens: Sequence[int]) -> None:
        for position, (saved, given) in enumerate(zip(self.input_ids or [], tokens[:-1], strict=False)):
            if saved != given:
                raise InvalidArgument(
                    f"{self._path} is of another text: its token {position} is {saved}, not {given}"
                )

    def read(self, rows: int) -> bytes:
        self._rows_read += rows
        return self._saved.read(self._rows_read - rows, rows)
