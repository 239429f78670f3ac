"""What a chat template is given, checked and in one form."""

import dataclasses
import datetime
import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from samebits.errors import InvalidArgument, naming
from samebits.text.plain_json import plain_json

DEFAULT_DATE = datetime.date(2024, 7, 26)  # The one that Llama 3's templates give when they have no clock.
MAX_MESSAGES = 10_000
# Some templates spell a special token from the role, so it cannot be any text.
ROLES = ("system", "developer", "user", "assistant", "tool")
# Templates look for these words, which are no client's own.
_PROTOCOL = {*ROLES, "role", "content", "reasoning_content", "tool_calls", "tool_call_id", "id", "name"}
_PROTOCOL |= {"type", "function", "arguments", "description", "parameters"}
# Arguments of transformers' apply_chat_template that are no variables, and variables that we set.
_NOT_OPTIONS = {"messages", "tools", "raise_exception", "strftime_now", "chat_template"}
_NOT_OPTIONS |= {"continue_final_message"}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    """Each has a role, and text as its content."""
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    date: datetime.date = DEFAULT_DATE

    @classmethod
    def of(
        cls, messages: object, tools: object = None, template_options: object = None, date: object = None
    ) -> Self:
        """A checked copy of what a caller gave."""
        if isinstance(messages, list | tuple) and len(messages) > MAX_MESSAGES:
            raise InvalidArgument(f"there are {len(messages)} messages, past the limit of {MAX_MESSAGES}")
        listed = _objects("messages", messages)
        if not listed:
            raise InvalidArgument("a conversation needs at least one message")
        checked = []
        for index, message in enumerate(listed):
            with naming(f"message {index}"):
                checked.append(_message(message))
        return cls(
            checked,
            None if tools is None else _objects("tools", tools) or None,
            {} if template_options is None else checked_options(template_options),
            day_of(date),
        )

    @classmethod
    def of_prompt(cls, prompt: str, date: datetime.date | None = None) -> Self:
        return cls([{"role": "user", "content": prompt}], date=day_of(date))

    def texts(self) -> Iterator[str]:
        """All that a client wrote, wherever it stands."""
        return _texts([self.messages, self.tools, list(self.template_options.values())])

    def rewritten(self, change: Callable[[str], str]) -> Self:
        """With each of its `texts` changed."""
        return dataclasses.replace(
            self,
            messages=_rewritten(self.messages, change),
            tools=_rewritten(self.tools, change),
            template_options={key: _rewritten(value, change) for key, value in self.template_options.items()},
        )

    def fields(self) -> dict[str, Any]:
        """As JSON has them."""
        return vars(self) | {"date": self.date.isoformat()}


def day_of(date: object) -> datetime.date:
    """Of a datetime, only the day counts."""
    if date is None:
        return DEFAULT_DATE
    if not isinstance(date, datetime.date):
        raise InvalidArgument(f"date must be a datetime.date, not {type(date).__name__}")
    return datetime.date(date.year, date.month, date.day)


def checked_options(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"template_options must be a mapping, not {type(value).__name__}")
    options: dict[str, Any] = plain_json("template_options", value)
    for name in options:
        if name in _NOT_OPTIONS or not name.isidentifier():
            raise InvalidArgument(f"template_options cannot set {reprlib.repr(name)}")
    return options


def _objects(name: str, value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list | tuple):
        raise InvalidArgument(f"{name} must be a list, not {type(value).__name__}")
    for index, item in enumerate(value):
        if not isinstance(item, Mapping):
            raise InvalidArgument(f"{name}: entry {index} must be a mapping, not {type(item).__name__}")
    return list(plain_json(name, value))


def _message(given: dict[str, Any]) -> dict[str, Any]:
    # Clients send null or [] for what a message lacks, but templates ask whether the key is there.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    if (role := message.get("role")) not in ROLES:
        raise InvalidArgument(f"role must be one of {', '.join(ROLES)}, not {reprlib.repr(role)}")
    if "content" not in message and role != "assistant":
        raise InvalidArgument("it has no content")
    message["content"] = _content(message.get("content", ""))
    if "tool_calls" in message:
        message["tool_calls"] = [_call(call) for call in _objects("tool_calls", message["tool_calls"])]
    return message


def _content(value: object) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise InvalidArgument(f"content must be text or a list of parts, not {type(value).__name__}")
    parts = _objects("content", value)
    for index, part in enumerate(parts):
        if (kind := part.get("type")) != "text":
            raise InvalidArgument(f"part {index} has type {reprlib.repr(kind)}, but only 'text' is supported")
        if not isinstance(part.get("text"), str):
            raise InvalidArgument(f"part {index} has no text")
    return "".join(part["text"] for part in parts)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send the arguments as JSON text, and templates take an object."""
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidArgument("a tool call needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"a tool call's arguments are not valid JSON: {error}") from error
    if not isinstance(arguments, dict):
        raise InvalidArgument(f"a tool call's arguments must be an object, not {type(arguments).__name__}")
    function["arguments"] = plain_json("a tool call's arguments", arguments)
    return call


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and value not in _PROTOCOL:
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)


def _rewritten(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return value if value in _PROTOCOL else change(value)
    if isinstance(value, dict):
        return {_rewritten(key, change): _rewritten(item, change) for key, item in value.items()}
    return [_rewritten(item, change) for item in value] if isinstance(value, list) else value
