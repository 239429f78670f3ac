"""Text to token ids and back, from a checkpoint's tokenizer.json."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import tokenizers

from samebits.chat_template import ChatTemplate
from samebits.errors import InvalidArgument
from samebits.json_files import read_settings
from samebits.one_line import one_line
from samebits.reading import read_model_text

_MARKER = "\ue000"  # A private-use character, to find where a template puts the message.


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The library raises a plain Exception, or a panic, whose class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InvalidArgument(f"{what}: {one_line(error)}") from error


def _load(path: Path) -> tokenizers.Tokenizer:
    if (text := read_model_text(path)) is None:
        raise InvalidArgument(f"{path.parent} has no tokenizer.json, which text needs")
    with _refusing(f"cannot load {path}"):
        tokenizer = tokenizers.Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        self._tokenizer = _load(self._path)
        self._folder = folder
        self._around_message: tuple[str, str, str] | None = None
        self._config = read_settings(folder / "tokenizer_config.json")
        self._named_tokens: dict[str, str] = {}
        for settings in (read_settings(folder / "special_tokens_map.json"), self._config):
            for name, token in settings.items():
                content = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(content, str):
                    self._named_tokens[name] = content

    @property
    def eos_token(self) -> int | None:
        content = self._named_tokens.get("eos_token")
        with _refusing(f"cannot look up the eos_token of {self._folder}"):
            return None if content is None else self._tokenizer.token_to_id(content)

    def encode(self, prompt: str, raw: bool) -> list[int]:
        """The prompt as a user's message in the chat template; as it stands if `raw`, or if there is none."""
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"the prompt is not valid UTF-8 at character {error.start}") from error
        template = None if raw else self._template
        if template:
            return self._encode_chat(template, prompt)
        return list(self._encoding(self._tokenizer, prompt, add_special_tokens=True).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        with _refusing(f"{self._path} cannot decode the answer"):
            return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def _encoding(
        self, tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
    ) -> tokenizers.Encoding:
        with _refusing(f"{self._path} cannot encode the prompt"):
            return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _encode_chat(self, template: ChatTemplate, message: str) -> list[int]:
        """A special token that the message spells out stays text: it cannot end the user's turn."""
        text = template.render(message)
        self._around_message = self._around_message or template.render(_MARKER).partition(_MARKER)
        before, _, after = self._around_message
        start, end = len(before), len(text) - len(after)
        special = {id_ for id_, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}

        encoding = self._encoding(self._tokenizer, text)
        tokens: list[int] = []
        for token, (first, last) in zip(encoding.ids, encoding.offsets, strict=True):
            in_message = token in special and start <= first and last <= end
            tokens += self._spell_out(text[first:last]) if in_message else [token]
        return tokens

    def _spell_out(self, text: str) -> list[int]:
        return list(self._encoding(self._plain, text).ids)

    @cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate.find(self._folder, self._config, self._named_tokens)

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A second copy that knows no special tokens, so that threads never see the first one change."""
        tokenizer = _load(self._path)
        tokenizer.encode_special_tokens = True
        return tokenizer
