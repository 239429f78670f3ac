"""Text to token ids and back, from a checkpoint's tokenizer.json and the files beside it."""

import datetime
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import tokenizers

from samebits.errors import Error, InvalidArgument
from samebits.files.model_files import ModelFiles
from samebits.one_line import one_line
from samebits.text.added_tokens import AddedTokens
from samebits.text.chat_template import ChatTemplate
from samebits.text.chat_tokens import ChatTokens, encoding_of
from samebits.text.conversation import Conversation
from samebits.text.long_prompts import refuse_if_far_past
from samebits.text.plain_json import checked_text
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


def _byte_level_alphabet() -> dict[str, int]:
    """A printable byte stands for itself, and the others take the characters from U+0100 on, in order."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    return dict(zip(letters, [*printable, *sorted({*range(256)} - {*printable})], strict=True))


_BYTE_OF = _byte_level_alphabet()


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
        self._is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        self._whole_texts: dict[int, str | None] = {}
        self._token_bytes: dict[int, bytes] = {}

    @property
    def eos_token(self) -> int | None:
        content = self._by_role.get("eos_token")
        with _refusing(f"cannot look up the eos_token of {self._files.folder}"):
            return None if content is None else self._tokenizer.token_to_id(content)

    @cached_property
    def sha256(self) -> str:
        return tokenizer_sha256(self._tokenizer)

    def definition(self) -> list[object]:
        """All that decides which ids a text or a conversation gets."""
        templates = [each and each.source for each in (self.template, self._template_for_tools)]
        return [self.to_json(), self._by_role, templates]

    def to_json(self) -> str:
        """As tokenizer.json, with the tokens that the other files add."""
        return str(self._tokenizer.to_str())

    def encode(
        self, prompt: str, raw: bool, date: datetime.date | None = None, context_limit: int | None = None
    ) -> list[int]:
        """The prompt as a user's message in the chat template; as it stands if `raw`, or if there is none."""
        conversation = Conversation.of_prompt(checked_text("the prompt", prompt), date)
        if not raw and self.template:
            return self.encode_chat(conversation, context_limit)
        with self._encoding(prompt, context_limit):
            return list(encoding_of(self._tokenizer, prompt, add_special_tokens=True).ids)

    def encode_chat(self, conversation: Conversation, context_limit: int | None = None) -> list[int]:
        template = self._template_for_tools if conversation.tools else self.template
        if template is None:
            raise InvalidArgument(f"{self._files.folder} has no chat template, which messages need")
        text = template.render_whole(conversation)
        with self._encoding(text, context_limit):
            return self._chat_tokens.encode(conversation, text, template.render)

    def encode_plain(self, text: str, context_limit: int | None = None) -> list[int]:
        with self._encoding(checked_text("the prompt", text), context_limit):
            return self._chat_tokens.encode_plain(text)

    def decode(self, tokens: Sequence[int], show_special: bool = False, shown: Container[int] = ()) -> str:
        """`shown` are special tokens to keep even without `show_special`."""
        # The library would leave in a special token whose spelling its normalizer changes.
        kept = [token for token in tokens if show_special or token not in self._special or token in shown]
        with _refusing(f"{self._path} cannot decode the answer"):
            return str(self._tokenizer.decode(kept, skip_special_tokens=False))

    def whole_text(self, token: int) -> str | None:
        """Its text, if that is the same after any whole character. Only byte-level tokens are known to be."""
        if token not in self._whole_texts:
            text = self.decode([token]) if self._is_byte_level else ""
            self._whole_texts[token] = None if not text or "\ufffd" in text else text
        return self._whole_texts[token]

    def token_id(self, spelling: str) -> int | None:
        id_: int | None = self._tokenizer.token_to_id(checked_text("a token's spelling", spelling))
        return id_

    def token_bytes(self, token: int) -> bytes:
        if token not in self._token_bytes:
            self._token_bytes[token] = self._bytes_of(token)
        return self._token_bytes[token]

    @cached_property
    def template(self) -> ChatTemplate | None:
        return ChatTemplate.find(self._files, self._config, self._by_role, tools=False)

    @cached_property
    def _template_for_tools(self) -> ChatTemplate | None:
        found = ChatTemplate.find(self._files, self._config, self._by_role, tools=True)
        return self.template if found and self.template and found.source == self.template.source else found

    @contextmanager
    def _encoding(self, text: str, context_limit: int | None) -> Iterator[None]:
        if self._why_no_encoding:
            raise InvalidArgument(self._why_no_encoding)
        with _refusing(f"{self._path} cannot encode the prompt"):
            if context_limit is not None:
                encode = partial(encoding_of, self._tokenizer, add_special_tokens=False)
                refuse_if_far_past(context_limit, text, encode, self._added.values())
            yield

    def _bytes_of(self, token: int) -> bytes:
        spelling = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level and all(letter in _BYTE_OF for letter in spelling):
            return bytes(map(_BYTE_OF.__getitem__, spelling))
        if token in self.byte_tokens and not self._is_byte_level:
            return bytes.fromhex(spelling[3:5])
        # After another token, since a decoder may drop the space that starts a text.
        once, twice = (self.decode([token] * count, show_special=True) for count in (1, 2))
        return twice[len(once) :].encode()

    @cached_property
    def _chat_tokens(self) -> ChatTokens:
        return ChatTokens(self._tokenizer, partial(_load, self._files, self._declared))
