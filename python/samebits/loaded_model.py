"""What is known of a loaded model without running it."""

from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.json_files import read_settings
from samebits.request import token_ids
from samebits.text_stream import text_of
from samebits.tokenizer import Tokenizer


class Recording(TypedDict):
    record_experts: bool
    record_blocks: bool
    hash_logits: bool


class LoadedModel:
    """Its config, its tokenizer, and the inputs that it can take."""

    def __init__(self, folder: Path, model: _native.Model) -> None:
        self.folder: Path = folder
        self._model: _native.Model = model
        self.info: _native.ModelInfo = model.info
        self.config: dict[str, Any] = read_settings(folder / "config.json")
        self.has_tokenizer: bool = (folder / "tokenizer.json").is_file()

    def encode(self, text: str, raw: bool = False) -> list[int]:
        """The tokens that `generate` makes of a prompt."""
        return self._tokenizer.encode(text, raw)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The model's end-of-sequence tokens."""
        tokens = [self._tokenizer.eos_token] if self.has_tokenizer else []
        for name, settings in (
            ("config.json", self.config),
            ("config.json", self._text_config),
            ("generation_config.json", read_settings(self.folder / "generation_config.json")),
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
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def _recording(self, *, hash_logits: bool, experts: bool = False, blocks: bool = False) -> Recording:
        model = f"this {self.info.architecture} model"
        if experts and not self.info.sparse_layers:
            raise InvalidArgument(f"experts were asked for, but {model} has none")
        if blocks and not self.info.indexed_layers:
            raise InvalidArgument(f"blocks were asked for, but {model} has no sparse attention")
        return Recording(
            record_experts=bool(experts), record_blocks=bool(blocks), hash_logits=bool(hash_logits)
        )

    def _input(self, tokens: object, most: int, name: str = "the input") -> list[int]:
        ids = token_ids(name, tokens, self.info.vocabulary)
        if not ids:
            raise InvalidArgument(f"{name} has no tokens")
        if len(ids) > most:
            raise InvalidArgument(
                f"{name} has {len(ids)} tokens, but the model's context limit is {self.info.context_limit}"
            )
        return ids

    def _text(self, prompt: list[int], tokens: list[int], finish: str) -> str | None:
        spoken = tokens[:-1] if finish == "stop_token" else tokens
        return text_of(self._tokenizer.decode, prompt, spoken) if self.has_tokenizer else None
