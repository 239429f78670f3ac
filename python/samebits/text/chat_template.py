"""A checkpoint's chat template. It is a stranger's program, so template_worker.py runs it in a process."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, Self

from samebits.errors import Error, InvalidArgument
from samebits.files.model_files import ModelFiles
from samebits.one_line import one_line
from samebits.text.conversation import Conversation

_PROGRAM = Path(__file__).with_name("template_worker.py")
_MAX_CHARACTERS = 1_000_000


def _refusal(cause: str) -> InvalidArgument:
    return InvalidArgument(f"the chat template failed (a raw prompt skips it): {one_line(cause)}")


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # Closes the pipes, and waits.
        pass


class _Worker:
    def __init__(self) -> None:
        # It finds Jinja where this process would, but never in the current folder, which may be the model's.
        folders = os.pathsep.join(folder for folder in map(str, sys.path) if os.path.isabs(folder))
        self._process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": folders, "LC_ALL": "C", "TZ": "UTC0"},
            start_new_session=True,  # Out of the reach of Ctrl-C.
        )
        self.end = weakref.finalize(self, _end, self._process)

    def is_running(self) -> bool:
        """False after a fork too, since the process is then no child of this one."""
        return self._process.poll() is None

    def ask(self, request: list[bytes]) -> tuple[str, str]:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        with contextlib.suppress(BrokenPipeError):
            requests.writelines(request)
            requests.flush()
        if (heading := answers.readline()).endswith(b"\n"):
            kind, size = heading.decode().split()
            if len(content := answers.read(int(size))) == int(size):
                return kind, content.decode()
        if (status := self._process.wait()) == -signal.SIGPROF:
            raise _refusal("it ran past its limit of time")
        raise Error(f"{sys.executable}, which runs the chat template, ended with status {status}")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        if len(source) > _MAX_CHARACTERS:
            raise _refusal(f"it has {len(source)} characters, past the limit of {_MAX_CHARACTERS}")
        self.source = source
        self._special_tokens = special_tokens
        self._opening = f"{json.dumps([source, special_tokens])}\n".encode()
        self._worker: _Worker | None = None
        self._lock = threading.Lock()

    @classmethod
    def find(
        cls,
        files: ModelFiles,
        tokenizer_config: dict[str, Any],
        special_tokens: dict[str, str],
        *,
        tools: bool,
    ) -> Self | None:
        """With `tools`, the one for conversations that have some."""
        if (text := files.text("chat_template.jinja")) is not None:
            return cls(text, special_tokens)
        name, source = "tokenizer_config.json", tokenizer_config.get("chat_template")
        if source is None:  # Older checkpoints that also take images keep it with their processor.
            name, source = "chat_template.json", files.settings("chat_template.json").get("chat_template")
        if source is None:
            return None
        if isinstance(source, list):
            entries = (entry for entry in reversed(source) if isinstance(entry, dict))
            source = {str(entry.get("name")): entry.get("template") for entry in entries}
        if isinstance(source, dict):
            source = source.get("tool_use" if tools and "tool_use" in source else "default")
        if not isinstance(source, str):
            raise InvalidArgument(f'{name}: chat_template must be text, or list one named "default"')
        return cls(source, special_tokens)

    def render_whole(self, conversation: Conversation) -> str:
        """As `render`, but refuses a conversation whose tools or turns the model would not see."""
        self._refuse_unread(conversation)
        text = self.render(conversation)
        # Some templates pass over a role that they do not know.
        for role in {message["role"] for message in conversation.messages} & {"developer", "tool"}:
            changed = [
                message | {"content": f"{message['content']}."} if message["role"] == role else message
                for message in conversation.messages
            ]
            if self.render(dataclasses.replace(conversation, messages=changed)) == text:
                raise InvalidArgument(f"the model's chat template leaves out messages with the role {role}")
        return text

    def render(self, conversation: Conversation) -> str:
        """Its turns, then the opening of the answer."""
        request = [f"{json.dumps(conversation.fields(), ensure_ascii=False)}\n".encode()]
        with self._lock:
            if self._worker is None or not self._worker.is_running():
                self._worker = _Worker()
                request.insert(0, self._opening)
            try:
                kind, text = self._worker.ask(request)
            except BaseException:  # After Ctrl-C, this answer would be taken for the next.
                self._worker.end()
                raise
        if kind == "error":
            raise _refusal(text)
        return text

    def _refuse_unread(self, conversation: Conversation) -> None:
        has_calls = any("tool_calls" in message for message in conversation.messages)
        for name, is_given in (("tools", conversation.tools), ("tool_calls", has_calls)):
            if is_given and not re.search(rf"\b{name}\b", self.source):
                raise InvalidArgument(f"the model's chat template takes no {name}, and would leave them out")
        if taken := sorted(self._special_tokens.keys() & conversation.template_options.keys()):
            raise InvalidArgument(f"template_options cannot set {taken[0]!r}")
