"""Splits an answer into reasoning, content and calls of tools. How its text is cut changes nothing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.server.tool_formats import Call, Schemas, ToolFormat


class Marks(NamedTuple):
    opening: str
    closing: str


def reasoning_marks_of(template: str) -> Marks | None:
    families = Marks("<think>", "</think>"), Marks("[THINK]", "[/THINK]")
    return next((marks for marks in families if marks.opening in template or marks.closing in template), None)


@dataclass(slots=True)
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


def _until(text: str, mark: str) -> tuple[str, str, bool]:
    """What certainly comes before the mark and the space that leads to it; the rest; whether it was found."""
    end = text.find(mark)
    if not (found := end >= 0):
        end = text.rfind(mark[0], -len(mark))  # No mark repeats its first character.
        end = end if end >= 0 and mark.startswith(text[end:]) else len(text)
    before = text[:end].rstrip()
    return before, text[len(before) :], found


class ReplyParser:
    """Reasoning and content are given as they come, and calls at the end. What is no call stays content.

    Args:
        is_reasoning: The prompt has already opened the reasoning.
    """

    def __init__(
        self, marks: Marks | None, is_reasoning: bool, tool_format: ToolFormat | None, schemas: Schemas
    ) -> None:
        self._opening, self._closing = marks or ("", "")
        self._format, self._schemas = tool_format, schemas
        self._held = ""
        self._skips_space = is_reasoning
        self._state = self._in_reasoning if is_reasoning else self._at_start if marks else self._at_answer

    def push(self, text: str) -> Reply:
        reply = Reply()
        self._held += text
        while True:
            if self._skips_space:
                self._held = self._held.lstrip()
                self._skips_space = not self._held
            if not self._held or not self._state(reply):
                return reply

    def finish(self, text: str = "") -> Reply:
        reply = self.push(text)
        if self._state == self._in_reasoning:
            reply.reasoning += self._held.rstrip()
        elif self._format and self._state == self._in_calls:
            self._read_calls(self._format, reply)
        else:
            reply.content += self._held
        return reply

    # Each state takes what it can of the held text, and returns whether another state follows.

    def _at_start(self, _reply: Reply) -> bool:
        text = self._held.lstrip()
        if text.startswith(self._opening):
            self._held, self._skips_space, self._state = text[len(self._opening) :], True, self._in_reasoning
        elif self._opening.startswith(text):
            return False
        else:
            self._state = self._at_answer
        return True

    def _in_reasoning(self, reply: Reply) -> bool:
        reply.reasoning, self._held, found = _until(self._held, self._closing)
        if found:
            self._held = self._held.partition(self._closing)[2]
            self._skips_space, self._state = True, self._at_answer
        return found

    def _at_answer(self, _reply: Reply) -> bool:
        is_unmarked = self._format and not self._format.opening
        if is_unmarked and self._held.isspace():
            return False
        self._state = self._in_calls if is_unmarked and self._held.lstrip()[0] == "{" else self._in_content
        return True

    def _in_content(self, reply: Reply) -> bool:
        if self._format and self._format.opening:
            reply.content, self._held, found = _until(self._held, self._format.opening)
            if found:
                self._state = self._in_calls
        else:
            reply.content, self._held = self._held, ""
        return False

    def _in_calls(self, _reply: Reply) -> bool:
        return False

    def _read_calls(self, tool_format: ToolFormat, reply: Reply) -> None:
        text, opening = self._held, tool_format.opening
        taken = searched = 0
        while (start := text.find(opening, searched)) >= 0:
            try:
                calls, searched = tool_format.read(text, start + len(opening), self._schemas)
            except ValueError:
                if not opening:
                    break
                searched = start + len(opening)
                continue
            reply.content += text[taken:start].rstrip()
            reply.calls += calls
            taken = searched
        reply.content += text[taken:].rstrip() if reply.calls else text
