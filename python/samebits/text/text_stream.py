"""An answer's text: what its tokens add to the decoding of the prompt."""

from collections.abc import Callable, Container, Sequence

Decode = Callable[[Sequence[int]], str]

_REPLACEMENT = "\ufffd"
# A token's text depends on those before it: a character has up to four bytes, and some decoders drop the
# space that starts a text.
_CONTEXT = 4


def shared_length(one: str, other: str) -> int:
    """How many characters they start with in common."""
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _is_silent(decode: Decode, token: int) -> bool:
    """A special token, or an id without a token. It is tried twice, since one space might be dropped."""
    return not decode([token, token])


def _context(decode: Decode, prompt: Sequence[int], byte_tokens: Container[int]) -> list[int]:
    """As much of the prompt's end as can bear on the answer's text."""
    context, missing = [], _CONTEXT
    for token in reversed(prompt):
        if not _is_silent(decode, token):
            context.append(token)
            missing -= token not in byte_tokens
        if not missing:
            break
    return context[::-1]


def text_of(
    decode: Decode, prompt: Sequence[int], tokens: Sequence[int], byte_tokens: Container[int] = ()
) -> str:
    """The decoding of all tokens, from where it leaves that of the prompt."""
    context = _context(decode, prompt, byte_tokens)
    text = decode([*context, *tokens])
    return text[shared_length(decode(context), text) :]


class TextStream:
    """Gives `text_of` in pieces as the tokens come, holding back what a later token can still change.

    Args:
        byte_tokens: SentencePiece's `<0x00>` to `<0xFF>`. A run of them is held until it ends, since one bad
            byte turns all of the run into U+FFFD.
        whole_text: Gives a token's text if that is the same after any whole character, which saves decoding.
    """

    def __init__(
        self,
        decode: Decode,
        prompt: Sequence[int],
        byte_tokens: Container[int] = (),
        whole_text: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        self._decode = decode
        self._whole_text = whole_text
        self._byte_tokens = byte_tokens
        self._window = _context(decode, prompt, byte_tokens)
        self._given = decode(self._window)  # The part of the window's text that the reader has.
        self._is_unfinished = self._given.endswith(_REPLACEMENT)

    def push(self, token: int) -> str:
        if not self._is_unfinished and (whole := self._whole_text(token)):
            self._window, self._given = [], ""
            return whole
        if _is_silent(self._decode, token):
            return ""
        self._window.append(token)
        if token in self._byte_tokens:
            return ""
        text = self._rest()
        unfinished = text.endswith(_REPLACEMENT)
        self._window = self._window[-_CONTEXT:]
        self._given = self._decode(self._window)
        self._is_unfinished = self._given.endswith(_REPLACEMENT)
        if unfinished:
            text, self._given = text[:-1], self._given[:-1]
        return text

    def finish(self) -> str:
        """The rest, with U+FFFD for a character that was never completed."""
        return self._rest()

    def _rest(self) -> str:
        text = self._decode(self._window)
        return text[shared_length(self._given, text) :]
