"""A loaded model: generation and teacher-forced logits."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from samebits import _native
from samebits.errors import DeviceError, InvalidArgument
from samebits.hub import model_folder
from samebits.json_files import read_settings
from samebits.text_stream import TextStream
from samebits.tokenizer import Tokenizer

_CPU = -1
_MAX_COUNT = 2**31 - 1  # Beyond any context, so a larger count means the same.


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    """The generated ids, the stop token included."""
    text: str
    finish: str
    """Why it ended: "stop_token", "max_tokens" or "context_limit"."""
    logits_sha256: str
    """Of the f32 rows of logits that the tokens were chosen from."""
    prompt_tokens: list[int]
    prompt_seconds: float
    tokens_per_second: float | None
    """From the first token to the last; None if they are the same."""
    variants: dict[str, list[str]]
    """For each op, the variants that ran."""


def choose_gpu(device: str) -> int:
    """The index of the GPU that `device` names, or -1 for the CPU."""
    if device == "auto":
        return _CPU if _native.why_gpu_unusable(0) else 0
    if device == "cpu":
        return _CPU
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)
    if not match:
        raise InvalidArgument(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    gpu = int(match[1] or 0)
    if reason := _native.why_gpu_unusable(gpu):
        raise DeviceError(reason)
    return gpu


def _count(name: str, value: int) -> int:
    if value < 1:
        raise InvalidArgument(f"{name} must be at least 1, not {value}")
    return min(operator.index(value), _MAX_COUNT)


class LLM:
    """A model from a folder or a Hugging Face id.

    Args:
        device: "auto" (a Hopper GPU if there is one, else the CPU), "cpu", "cuda" or "cuda:N".
        quant: "fp8" quantizes the 16-bit matrices of the layers on load.
        copy_weights: On the CPU, copy the weights rather than read them from their mapped files.
        on_progress: Called with the bytes loaded so far, and their total.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        quant: str | None = None,
        copy_weights: bool = False,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> None:
        if quant not in (None, "fp8"):
            raise InvalidArgument(f"quant must be 'fp8' or None, not {quant!r}")
        gpu = choose_gpu(device)
        self.folder: Path = model_folder(model)
        self._model = _native.load(self.folder, gpu, quant == "fp8", copy_weights, on_progress)
        self.info: _native.ModelInfo = self._model.info

    def generate(
        self,
        prompts: str | Iterable[str],
        max_tokens: int = 64,
        *,
        raw: bool = False,
        on_text: Callable[[int, str], object] | None = None,
    ) -> list[Generation]:
        """Greedy answers, one for each prompt.

        Args:
            raw: Continue each prompt as it stands, without the chat template.
            on_text: Called with a prompt's index and each new piece of its answer, in whole characters.
        """
        max_tokens = _count("max_tokens", max_tokens)
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        for text in texts:
            if not isinstance(text, str):
                raise InvalidArgument(f"a prompt must be a str, not {type(text).__name__}")
        encoded = [self._tokenizer.encode(text, raw) for text in texts]
        return [self._generate(index, prompt, max_tokens, on_text) for index, prompt in enumerate(encoded)]

    def logits(
        self,
        tokens: Sequence[int],
        on_rows: Callable[[bytes], object] | None = None,
        *,
        chunk: int = _native.DEFAULT_CHUNK,
    ) -> _native.RunReport:
        """Teacher-forced logits: row t follows tokens 0 to t.

        Args:
            on_rows: Gets the rows in order, a few at a time, as little-endian f32.
            chunk: The most tokens in one pass. It changes no bit.
        """
        ids = [operator.index(token) for token in tokens]
        for position, token in enumerate(ids):
            if abs(token) > _MAX_COUNT:
                raise InvalidArgument(f"token {token} at position {position} does not fit in 32 bits")
        return self._model.logits(ids, _count("chunk", chunk), on_rows)

    def _generate(
        self, index: int, prompt: list[int], max_tokens: int, on_text: Callable[[int, str], object] | None
    ) -> Generation:
        stream = TextStream(self._tokenizer.decode, prompt)
        pieces: list[str] = []

        def emit(piece: str) -> None:
            pieces.append(piece)
            if piece and on_text:
                on_text(index, piece)

        def on_token(token: int) -> None:
            if token not in self._stop_tokens:
                emit(stream.push(token))

        result = self._model.generate(prompt, max_tokens, self._stop_tokens, on_token)
        emit(stream.finish())
        steps = len(result.tokens) - 1
        return Generation(
            tokens=result.tokens,
            text="".join(pieces),
            finish=result.finish.name,
            logits_sha256=result.report.logits_sha256,
            prompt_tokens=prompt,
            prompt_seconds=result.prompt_seconds,
            tokens_per_second=steps / result.decode_seconds if steps else None,
            variants=result.report.variants,
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    @cached_property
    def _stop_tokens(self) -> list[int]:
        tokens = [self._tokenizer.eos_token]
        for name in ("config.json", "generation_config.json"):
            value = read_settings(self.folder / name).get("eos_token_id")
            listed = value if isinstance(value, list) else [value]
            if not all(token is None or type(token) is int for token in listed):
                raise InvalidArgument(f"{name}: eos_token_id must be an id or a list of ids, not {value!r}")
            tokens += listed
        return sorted({token for token in tokens if token is not None and 0 <= token < self.info.vocabulary})
