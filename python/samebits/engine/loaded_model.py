"""What is known of a loaded model without running it."""

import datetime
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from samebits import _native
from samebits.engine.request import as_list, token_ids
from samebits.errors import InvalidArgument
from samebits.files.hub import Source
from samebits.files.model_files import ModelFiles
from samebits.text.text_stream import TextStream, text_of

if TYPE_CHECKING:
    from samebits.text.tokenizer import Tokenizer


class Recording(TypedDict):
    record_experts: bool
    record_blocks: bool
    hash_logits: bool


class LoadedModel:
    """Its config, its tokenizer, and the inputs that it can take, all as they were when it was loaded."""

    def __init__(self, source: Source, tokenizer_source: Source, load: Callable[[], _native.Model]) -> None:
        # The small files come first, since loading the weights may take minutes.
        self._files = ModelFiles(source.folder)
        is_apart = tokenizer_source != source
        self._tokenizer_files = ModelFiles(tokenizer_source.folder) if is_apart else self._files
        self.has_tokenizer: bool = self._tokenizer_files.has("tokenizer.json")
        if is_apart and not self.has_tokenizer:
            raise InvalidArgument(f"{tokenizer_source.name} has no tokenizer.json")
        self._model: _native.Model = load()
        self.name: str = source.name
        self.folder: Path = source.folder
        self.source: Source = source
        """Of the weights: after an update from a checkpoint, that one."""
        self.tokenizer_source: Source = tokenizer_source
        self.info: _native.ModelInfo = self._model.info
        self.config: dict[str, Any] = self._files.settings("config.json")

    def encode(self, text: str, raw: bool = False, *, date: datetime.date | None = None) -> list[int]:
        """The tokens that `generate` makes of a prompt. It also takes a text that is longer than the context.

        Args:
            raw: Skip the chat template.
            date: The day that the template takes for today. By default, 26 July 2024.
        """
        return self._tokenizer.encode(text, raw, date)

    @property
    def tokenizer_sha256(self) -> str | None:
        """The hash of how the tokenizer turns ids into text. None if there is no tokenizer."""
        return self._tokenizer.sha256 if self.has_tokenizer else None

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The model's end-of-sequence tokens."""
        tokens = [self._tokenizer.eos_token] if self.has_tokenizer else []
        for name, settings in (
            ("config.json", self.config),
            ("config.json", self._text_config),
            ("generation_config.json", self._files.settings("generation_config.json")),
        ):
            value = settings.get("eos_token_id")
            listed = value if isinstance(value, list) else [value]
            if not all(token is None or type(token) is int for token in listed):
                raise InvalidArgument(f"{name}: eos_token_id must be an id or a list of ids, not {value!r}")
            tokens += listed
        return sorted({token for token in tokens if token is not None and 0 <= token < self.info.vocabulary})

    @property
    def _text_config(self) -> dict[str, Any]:
        """A model that also takes images wraps its text model's config."""
        inner = self.config.get("text_config")
        return inner if isinstance(inner, dict) else self.config

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from samebits.text.tokenizer import Tokenizer  # It needs pydantic, which is slow to import.

        return Tokenizer(self._tokenizer_files)

    def _recording(self, *, hash_logits: bool, experts: bool = False, blocks: bool = False) -> Recording:
        model = f"this {self.info.architecture} model"
        if experts and not self.info.sparse_layers:
            raise InvalidArgument(f"experts were asked for, but {model} has none")
        if blocks and not self.info.indexed_layers:
            raise InvalidArgument(f"blocks were asked for, but {model} has no sparse attention")
        return Recording(
            record_experts=bool(experts), record_blocks=bool(blocks), hash_logits=bool(hash_logits)
        )

    def _encode_prompt(self, text: str, raw: bool, *, date: datetime.date | None = None) -> list[int]:
        """As `encode`, but a text far past the context is refused before it can fill the memory."""
        return self._tokenizer.encode(text, raw, date, self.info.context_limit)

    def _input(self, tokens: object, most: int, name: str = "the input") -> list[int]:
        values = as_list(name, tokens)
        if not values:
            raise InvalidArgument(f"{name} has no tokens")
        if len(values) > most:
            raise InvalidArgument(
                f"{name} has {len(values)} tokens, but the model's context limit is {self.info.context_limit}"
            )
        return token_ids(name, values, self.info.vocabulary)

    def _text(self, prompt: list[int], tokens: list[int], finish: str) -> str | None:
        if not self.has_tokenizer:
            return None
        spoken = tokens[:-1] if finish == "stop_token" else tokens
        return text_of(self._tokenizer.decode, prompt, spoken, self._tokenizer.byte_tokens)

    def _stream(self, prompt: list[int]) -> TextStream:
        return TextStream(self._tokenizer.decode, prompt, self._tokenizer.byte_tokens)

    def _prompt_text(self, tokens: list[int]) -> str | None:
        return self._tokenizer.decode(tokens, show_special=True) if self.has_tokenizer else None
