"""Text to token ids and back, from a checkpoint's tokenizer.json and the files beside it."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import tokenizers

from samebits.errors import Error, InvalidArgument
from samebits.files.model_files import ModelFiles
from samebits.one_line import one_line
from samebits.text.added_tokens import AddedTokens
from samebits.text.chat_template import ChatTemplate
from samebits.text.chat_tokens import ChatTokens
from samebits.text.long_prompts import refuse_if_far_past
from samebits.text.tokenizer_hash import tokenizer_sha256


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        # The library raises a plain Exception, or a panic, whose class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InvalidArgument(f"{what}: {one_line(error)}") from error


def _load(files: ModelFiles, added: Sequence[tokenizers.AddedToken] = ()) -> tokenizers.Tokenizer:
    if (text := files.text("tokenizer.json")) is None:
        raise InvalidArgument(f"{files.folder} has no tokenizer.json, which text needs")
    with _refusing(f"cannot load {files.folder / 'tokenizer.json'}"):
        tokenizer = tokenizers.Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None  # It would pick other tokens each time.
    tokenizer.add_tokens(list(added))
    return tokenizer


def _check(prompt: str, date: datetime.date | None) -> None:
    if not isinstance(prompt, str):
        raise InvalidArgument(f"the prompt must be text, not {type(prompt).__name__}")
    if not isinstance(date, datetime.date | None):
        raise InvalidArgument(f"date must be a datetime.date, not {type(date).__name__}")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"the prompt is not valid UTF-8 at character {error.start}") from error


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        self._files, self._path = files, files.folder / "tokenizer.json"
        self._tokenizer = _load(files)
        self._config = files.settings("tokenizer_config.json")
        declared = AddedTokens(files, self._config)
        self._by_role = declared.by_role
        self._declared: list[tokenizers.AddedToken] = []
        self._why_no_encoding: str | None = None
        try:
            with _refusing(f"cannot add the special tokens of {files.folder}"):
                self._declared = declared.beyond(self._tokenizer.get_added_tokens_decoder())
                self._tokenizer.add_tokens(self._declared)
        except InvalidArgument as refusal:  # Prompts of ids can do without those lists.
            self._why_no_encoding = str(refusal)

        self._added = self._tokenizer.get_added_tokens_decoder()
        self._special = {id_ for id_, token in self._added.items() if token.special}
        byte_ids = (self._tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        self.byte_tokens = {id_ for id_ in byte_ids if id_ is not None}

    @property
    def eos_token(self) -> int | None:
        content = self._by_role.get("eos_token")
        with _refusing(f"cannot look up the eos_token of {self._files.folder}"):
            return None if content is None else self._tokenizer.token_to_id(content)

    @cached_property
    def sha256(self) -> str:
        return tokenizer_sha256(self._tokenizer)

    def encode(
        self, prompt: str, raw: bool, date: datetime.date | None = None, context_limit: int | None = None
    ) -> list[int]:
        """The prompt as a user's message in the chat template; as it stands if `raw`, or if there is none."""
        _check(prompt, date)
        if self._why_no_encoding:
            raise InvalidArgument(self._why_no_encoding)
        template = None if raw else self._template
        text = template.render(prompt, date) if template else prompt
        with _refusing(f"{self._path} cannot encode the prompt"):
            if context_limit is not None:
                encode = partial(self._tokenizer.encode, add_special_tokens=False)
                refuse_if_far_past(context_limit, text, encode, self._added.values())
            if template:
                return self._chat_tokens.encode(prompt, text, partial(template.render, date=date))
            return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: Sequence[int], show_special: bool = False) -> str:
        # The library would leave in a special token whose spelling its normalizer changes.
        shown = [token for token in tokens if show_special or token not in self._special]
        with _refusing(f"{self._path} cannot decode the answer"):
            return str(self._tokenizer.decode(shown, skip_special_tokens=False))

    @cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate.find(self._files, self._config, self._by_role)

    @cached_property
    def _chat_tokens(self) -> ChatTokens:
        return ChatTokens(self._tokenizer, partial(_load, self._files, self._declared))
