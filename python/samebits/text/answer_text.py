"""An answer's text as its tokens come, up to a stop string."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from samebits.text.text_stream import TextStream


class WholeAnswer(NamedTuple):
    text: str | None
    tokens: int
    """How many it has, up to the one that completes any stop string."""
    stop_string: str | None = None
    was_unfinished: bool = False
    """The stop string ends in text that a further token could have changed."""


class AnswerText:
    """It reads token by token, so where it stops does not depend on how many tokens a step brings.

    Of the stop strings, the one that ends first in the text counts, and of those the longest.
    """

    def __init__(self, stream: TextStream, stops: Sequence[str], stop_tokens: Container[int]) -> None:
        self.stop_string: str | None = None
        self.tokens = 0
        """How many have been read. The last of them completed any stop string."""
        self._stream = stream
        self._stops = stops
        self._stop_tokens = stop_tokens
        self._starts = {stop[0] for stop in stops}
        self._held = ""  # The longest end of the text that starts a stop string.

    def push(self, tokens: Iterable[int]) -> str:
        """The text that is now certain to be part of the answer."""
        text = ""
        for token in tokens:
            if self.stop_string:
                break
            self.tokens += 1
            if token not in self._stop_tokens:
                piece = self._stream.push(token)
                text += self._release(piece) if self._stops else piece
        return text

    def finish(self) -> str:
        """The rest, once the last token has been pushed."""
        if self.stop_string:
            return ""
        return self._release(self._stream.finish()) + self._held

    def _release(self, piece: str) -> str:
        text = self._held + piece
        if self._starts.isdisjoint(text):
            return text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, end, self.stop_string = min(found)
            self._held = ""
        else:
            end = next((at for at in range(len(text)) if self._may_start_at(text, at)), len(text))
            self._held = text[end:]
        return text[:end]

    def _may_start_at(self, text: str, at: int) -> bool:
        return text[at] in self._starts and any(stop.startswith(text[at:]) for stop in self._stops)
