"""A checkpoint's chat template. It is a stranger's program, so template_worker.py runs it in a process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, Self

from samebits.errors import Error, InvalidArgument
from samebits.one_line import one_line
from samebits.reading import read_model_text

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
            env=os.environ | {"PYTHONPATH": folders},
            start_new_session=True,  # Out of the reach of Ctrl-C.
        )
        self.end = weakref.finalize(self, _end, self._process)

    def is_running(self) -> bool:
        """False after a fork too, since the process is then no child of this one."""
        return self._process.poll() is None

    def ask(self, *lines: object) -> dict[str, str]:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        with contextlib.suppress(BrokenPipeError):
            requests.writelines(f"{json.dumps(line)}\n".encode() for line in lines)
            requests.flush()
        if (answer := answers.readline()).endswith(b"\n"):
            return dict(json.loads(answer))
        if (status := self._process.wait()) == -signal.SIGPROF:
            raise _refusal("it ran past its limit of time")
        raise Error(f"{sys.executable}, which runs the chat template, ended with status {status}")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        if len(source) > _MAX_CHARACTERS:
            raise _refusal(f"it has {len(source)} characters, past the limit of {_MAX_CHARACTERS}")
        self._opening = [source, special_tokens]
        self._worker: _Worker | None = None
        self._lock = threading.Lock()

    @classmethod
    def find(
        cls, folder: Path, tokenizer_config: dict[str, Any], special_tokens: dict[str, str]
    ) -> Self | None:
        source: object = read_model_text(folder / "chat_template.jinja")
        if source is None:
            source = tokenizer_config.get("chat_template")
        if source is None:
            return None
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(named, {}).get("template")
        if not isinstance(source, str):
            raise InvalidArgument(
                'tokenizer_config.json: chat_template must be text, or list one named "default"'
            )
        return cls(source, special_tokens)

    def render(self, message: str) -> str:
        """One turn of the user's, then the opening of the answer."""
        with self._lock:
            lines: list[object] = [message]
            if self._worker is None or not self._worker.is_running():
                self._worker = _Worker()
                lines.insert(0, self._opening)
            try:
                answer = self._worker.ask(*lines)
            except BaseException:  # After Ctrl-C, this answer would be taken for the next.
                self._worker.end()
                raise
        if "error" in answer:
            raise _refusal(answer["error"])
        return answer["text"]
