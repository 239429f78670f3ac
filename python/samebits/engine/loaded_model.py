"""What is known of a loaded model without running it."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from samebits import _native
from samebits.engine.checks import as_list, token_ids, whole_number
from samebits.engine.request import Messages
from samebits.engine.settings import Settings
from samebits.errors import InvalidArgument, naming
from samebits.files.hub import Source
from samebits.files.model_files import ModelFiles
from samebits.text.answer_text import AnswerText, WholeAnswer
from samebits.text.conversation import Conversation
from samebits.text.grammars import Grammars
from samebits.text.text_stream import TextStream, text_of

if TYPE_CHECKING:
    from samebits.text.tokenizer import Tokenizer


_SAMPLING_DEFAULTS: tuple[str, ...] = ("temperature", "top_k", "top_p", "min_p")
_SAMPLING_DEFAULTS += ("repetition_penalty", "presence_penalty", "frequency_penalty")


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

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        *,
        date: datetime.date | None = None,
    ) -> list[int]:
        """The tokens that `chat` makes of a conversation, unless they are far more than fit the context."""
        return self._encode_conversation(Conversation.of(messages, tools, template_options, date))

    def encode_plain(self, text: str) -> list[int]:
        """As a raw prompt, but a special token's spelling stays text. It must not be far past the context."""
        return self._tokenizer.encode_plain(text, self.info.context_limit)

    def decode(self, tokens: Sequence[int], show_special: bool = False) -> str:
        return self._tokenizer.decode(token_ids("tokens", tokens, self.info.vocabulary), show_special)

    def token_bytes(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character. A special token gives its spelling."""
        return self._tokenizer.token_bytes(whole_number("token", token, 0, self.info.vocabulary - 1))

    def token_id(self, spelling: str) -> int | None:
        """Of a token as tokenizer.json spells it, or None."""
        return self._tokenizer.token_id(spelling)

    @property
    def chat_template(self) -> str | None:
        template = self._tokenizer.template if self.has_tokenizer else None
        return template.source if template else None

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What generation_config.json advises, as keywords of `generate`, which does not apply them."""
        config = self._files.settings("generation_config.json")
        advised = {name: config[name] for name in _SAMPLING_DEFAULTS if config.get(name) is not None}
        if config.get("do_sample") is False:
            advised["temperature"] = 0
        if advised.get("top_k") == -1:  # vLLM's way to keep all.
            advised["top_k"] = 0
        with naming("generation_config.json"):
            settings = Settings(**advised)
        return {name: getattr(settings, name) for name in advised}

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

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer.to_json(), self.info.vocabulary)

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

    def _encode_conversation(self, conversation: Conversation) -> list[int]:
        return self._tokenizer.encode_chat(conversation, self.info.context_limit)

    def _input(self, tokens: object, most: int, name: str = "the input") -> list[int]:
        values = as_list(name, tokens)
        if not values:
            raise InvalidArgument(f"{name} has no tokens")
        if len(values) > most:
            raise InvalidArgument(
                f"{name} has {len(values)} tokens, but the model's context limit is {self.info.context_limit}"
            )
        return token_ids(name, values, self.info.vocabulary)

    def _answer(
        self, prompt: list[int], tokens: list[int], settings: Settings, is_whole: bool = True
    ) -> WholeAnswer:
        """Unless it `is_whole`, more tokens could have followed, so text that they may change is unread."""
        if not self.has_tokenizer:
            return WholeAnswer(None, len(tokens))
        if not settings.stop:
            spoken = [token for token in tokens if token not in settings.stop_tokens]
            return WholeAnswer(self._text(prompt, spoken, settings.shown_tokens), len(tokens))
        answer = self._answer_text(prompt, settings)
        text, certain = answer.push(tokens), answer.stop_string
        text += answer.finish() if is_whole else ""
        return WholeAnswer(text, answer.tokens, answer.stop_string, answer.stop_string != certain)

    def _answer_text(self, prompt: list[int], settings: Settings) -> AnswerText:
        return AnswerText(self._stream(prompt, settings.shown_tokens), settings.stop, settings.stop_tokens)

    def _text(self, prompt: list[int], tokens: list[int], shown: Sequence[int] = ()) -> str:
        decode = partial(self._tokenizer.decode, shown=frozenset(shown))
        return text_of(decode, prompt, tokens, self._tokenizer.byte_tokens)

    def _stream(self, prompt: list[int], shown: Sequence[int] = ()) -> TextStream:
        decode = partial(self._tokenizer.decode, shown=frozenset(shown))
        return TextStream(decode, prompt, self._tokenizer.byte_tokens, self._tokenizer.whole_text)

    def _prompt_text(self, tokens: list[int]) -> str | None:
        return self._tokenizer.decode(tokens, show_special=True) if self.has_tokenizer else None
