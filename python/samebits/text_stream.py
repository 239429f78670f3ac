from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
_MAX_HELD = 16
_UNFINISHED_BYTES = 3


class TextStream:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # Some tokenizers drop the space at the start of a text, so tokens are decoded after their context.
        self._context = list(prompt[-1:])
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._text_of(self._held)
        if text and not text.endswith(_REPLACEMENT):
            self._context, self._held = self._held, []
            return text
        if not self._decode([token, token]):  # A special token. Twice, since one space might be stripped.
            self._held.pop()
        return self._release_broken(text) if len(self._held) > _MAX_HELD else ""

    def finish(self) -> str:
        """The rest, with U+FFFD for a character that was never completed."""
        return self._text_of(self._held)

    def _release_broken(self, text: str) -> str:
        """Only the last bytes can still become a character. Holding all would take quadratic time."""
        for kept in range(_UNFINISHED_BYTES, 2 * _UNFINISHED_BYTES + 1):
            early, late = self._held[:-kept], self._held[-kept:]
            if (released := self._text_of(early)) + self._decode(late) == text:
                self._context, self._held = early, late
                return released
        return ""

    def _text_of(self, tokens: list[int]) -> str:
        before = self._decode(self._context)
        whole = self._decode(self._context + tokens)
        if before.endswith(_REPLACEMENT) or not whole.startswith(before):
            return self._decode(tokens)
        return whole[len(before) :]


def text_of(decode: Callable[[Sequence[int]], str], prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """The pieces of a TextStream, joined."""
    before, whole = decode(prompt[-1:]), decode([*prompt[-1:], *tokens])
    if _REPLACEMENT not in before + whole and whole.startswith(before):
        return whole[len(before) :]
    # How much a decoder replaces around a broken character depends on how the tokens are cut.
    stream = TextStream(decode, prompt)
    return "".join(map(stream.push, tokens)) + stream.finish()
