from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"


class TextStream:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # Some tokenizers drop the space at the start of a text, so tokens are decoded after their context.
        self._context = list(prompt[-1:])
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._context, self._held = self._held, []
        return text

    def finish(self) -> str:
        """The rest, with U+FFFD for a character that was never completed."""
        return self._held_text()

    def _held_text(self) -> str:
        before = self._decode(self._context)
        whole = self._decode(self._context + self._held)
        if before.endswith(_REPLACEMENT) or not whole.startswith(before):
            return self._decode(self._held)
        return whole[len(before) :]


def text_of(decode: Callable[[Sequence[int]], str], prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """The pieces of a TextStream, joined."""
    before, whole = decode(prompt[-1:]), decode([*prompt[-1:], *tokens])
    if _REPLACEMENT not in before + whole and whole.startswith(before):
        return whole[len(before) :]
    # How much a decoder replaces around a broken character depends on how the tokens are cut.
    stream = TextStream(decode, prompt)
    return "".join(map(stream.push, tokens)) + stream.finish()
