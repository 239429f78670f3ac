"""Tokenizes a chat so that only the template writes special tokens: a message cannot end the user's turn.

A template may trim, repeat or rewrite a client's texts. So it is rendered a second time, with a decoy: those
texts without the characters that start or end special tokens. The tokens that remain are the template's own.
"""

import itertools
import re
import secrets
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import tokenizers

from samebits.errors import InvalidArgument
from samebits.text.conversation import Conversation
from samebits.text.text_stream import shared_length

_LONG_TEXT = 2000


def encoding_of(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
    """Only a batch lets other threads run meanwhile, but it is slower to start."""
    if len(text) < _LONG_TEXT:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]


class _Special(NamedTuple):
    """A special token at its place in a text."""

    id: int
    start: int
    end: int


def _ids(tokens: list[_Special]) -> list[int]:
    return [each.id for each in tokens]


def _counts(tokens: list[_Special]) -> Counter[int]:
    return Counter(_ids(tokens))


def _folded(text: str) -> str:
    """Templates change case, and tokenizers normalize."""
    return unicodedata.normalize("NFKC", text).casefold()


class ChatTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, load: Callable[[], tokenizers.Tokenizer]) -> None:
        """`load` gives another copy of the tokenizer."""
        self._tokenizer, self._load = tokenizer, load
        self._special = {
            id_: each for id_, each in tokenizer.get_added_tokens_decoder().items() if each.special
        }
        self._spellings = {
            id_: _folded(each.content.strip() or each.content) for id_, each in self._special.items()
        }
        self._edges = {edge for each in self._spellings.values() for edge in (each[0], each[-1])}
        self._filler = next(each for each in map(chr, itertools.count(ord("~"))) if each not in self._edges)
        self._secret = secrets.token_hex(16)  # No message can spell it, and it reaches no result.

    def encode(
        self, conversation: Conversation, text: str, render: Callable[[Conversation], str]
    ) -> list[int]:
        """`text` is what `render` made of the conversation."""
        ids, found = self._find(text)
        message = "".join(conversation.texts())
        mask = {ord(letter): self._filler for letter in set(message) if self._edges & set(_folded(letter))}
        if not found or not mask:
            return ids
        try:
            decoy = render(conversation.rewritten(lambda each: each.translate(mask)))
        except InvalidArgument:  # The template insists on some markup in the message.
            self._refuse_any(
                [id_ for id_ in {each.id for each in found} if self._may_spell(conversation, id_)]
            )
            return ids
        _, expected = self._find(decoy)
        # Templates look for markup such as </think>. A second decoy keeps all but the special tokens.
        is_spelled = self._any_spelling.search(message)
        closer = render(conversation.rewritten(self._without_spellings)) if is_spelled else text
        own = self._find(closer)[1] if is_spelled else found
        if _ids(found) == _ids(own) == _ids(expected):
            return ids
        if text.translate(mask) == decoy.translate(mask):
            return self._encode_with_only(expected, text)
        if _ids(own) == _ids(expected) and text.translate(mask) == closer.translate(mask):
            return self._encode_with_only(own, text)
        own = self._outside_changes(message, text, decoy, found)
        self._refuse_any(list((_counts(found) & _counts(expected)) - _counts(own)))  # They would be lost.
        return self._encode_with_only(own, text)

    def encode_plain(self, text: str) -> list[int]:
        """Without a template: the only special tokens are those that the tokenizer puts around any text."""
        return self._encode_with_only([], text, add_special_tokens=True)

    def _may_spell(self, conversation: Conversation, id_: int) -> bool:
        """Within one text, or from the end of one into another."""
        texts, spelling = list(map(_folded, conversation.texts())), self._spellings[id_]
        starts = tuple(spelling[:end] for end in range(1, len(spelling)))
        return any(spelling in each or (len(texts) > 1 and each.rstrip().endswith(starts)) for each in texts)

    def _without_spellings(self, text: str) -> str:
        return self._any_spelling.sub(lambda found: self._filler + found[0][1:], text)

    @cached_property
    def _any_spelling(self) -> re.Pattern[str]:
        contents = (each.content.strip() or each.content for each in self._special.values())
        return re.compile("|".join(map(re.escape, contents)))

    def _find(self, text: str) -> tuple[list[int], list[_Special]]:
        encoding = encoding_of(self._tokenizer, text, add_special_tokens=False)
        ids, found = encoding.ids, []
        for index in itertools.compress(itertools.count(), map(self._special.__contains__, ids)):
            id_, (start, end) = ids[index], encoding.token_to_chars(index) or (0, 0)
            content, span = self._special[id_].content, text[start:end]
            if self._spellings[id_] in _folded(span):  # Otherwise it stands for an unknown character.
                spelled = content if content in span else span.strip()  # Without the space that it took in.
                start += span.index(spelled)
                found.append(_Special(id_, start, start + len(spelled)))
        return ids, found

    def _outside_changes(self, message: str, text: str, decoy: str, found: list[_Special]) -> list[_Special]:
        """If the template told the decoy apart: the tokens that the message cannot have made."""
        first = shared_length(text, decoy)
        last = len(text) - shared_length(text[::-1], decoy[::-1])
        letters = set(_folded(message))
        return [
            each
            for each in found
            if each.end <= first or each.start >= last or not letters.issuperset(self._spellings[each.id])
        ]

    def _refuse_any(self, ids: list[int]) -> None:
        if ids:
            raise InvalidArgument(
                f"the message's {self._special[min(ids)].content!r:.60} cannot be told from the chat "
                "template's: remove it, or give a raw prompt"
            )

    def _encode_with_only(
        self, own: list[_Special], text: str, add_special_tokens: bool = False
    ) -> list[int]:
        """In one pass, since a piece on its own may get other tokens, such as a leading space."""
        plain, originals = self._plain
        pieces, end = [], 0
        for each in own:
            pieces += [text[end : each.start], self._alias(each.id)]
            end = each.end
        text = "".join([*pieces, text[end:]])
        encoding = encoding_of(plain, text, add_special_tokens)
        ids = []
        for id_, token, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if self._secret in token:
                ids.append(originals[id_])
            elif id_ in self._special and self._spellings[id_] in _folded(text[start:end]):
                # A Unigram model has the special tokens among its own pieces.
                ids += [piece.id for letter in token for piece in plain.model.tokenize(letter)]
            else:
                ids.append(id_)
        return ids

    def _alias(self, id_: int) -> str:
        return f"<{self._secret}{id_}>"

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A copy that knows special tokens only by their aliases, and the ids that those stand for."""
        plain = self._load()
        plain.encode_special_tokens = True
        flags = {id_: each.__getstate__() for id_, each in self._special.items()}
        for id_, each in flags.items():
            each.update(content=self._alias(id_), special=False)
        plain.add_tokens([tokenizers.AddedToken(**each) for each in flags.values()])
        return plain, {plain.token_to_id(self._alias(id_)): id_ for id_ in self._special}
