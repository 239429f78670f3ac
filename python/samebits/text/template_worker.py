"""The program that renders one chat template. It imports nothing of samebits, so that it starts quickly.

Jinja's sandbox keeps a template from Python and from files, but not from looping for ever or filling the
memory, even within one operator. Only a process can be held to limits on those.

The first line of stdin is JSON: the template and its variables. Each request is then a line of JSON, with a
conversation's fields. Its answer is a line with "text" or "error" and a number of bytes, and those bytes. All
text is UTF-8. SIGPROF ends the process when its time is up.
"""

import datetime
import functools
import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_SECONDS = 0.5  # Of processor time, so that a busy machine refuses nothing more.
_MAX_BYTES = 128 << 20
_MAX_CHARACTERS = 100_000
# What each character of the request adds to those, and what each message adds besides.
_SECONDS_EACH, _BYTES_EACH, _CHARACTERS_EACH = 1e-6, 64, 8
_SECONDS_EACH_MESSAGE = 5e-4


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes for HTML. Templates rely on transformers' order of the arguments."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _GenerationTag(Extension):
    """It marks the assistant's words for trainers, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@functools.cache
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    # These would change a prompt's tokens from run to run.
    del environment.filters["random"], environment.globals["lipsum"]
    return environment.from_string(source)


@contextmanager
def _limits(characters: int, messages: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    most = used + _MAX_BYTES + _BYTES_EACH * characters
    if before[0] == resource.RLIM_INFINITY or most < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
    seconds = _MAX_SECONDS + _SECONDS_EACH * characters + _SECONDS_EACH_MESSAGE * messages
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _answer(source: str, variables: dict[str, str], request: str) -> tuple[str, bytes]:
    given: dict[str, Any] = json.loads(request)
    midnight = datetime.datetime.fromisoformat(given["date"])
    with _limits(len(request), len(given["messages"])):
        try:
            text = _compiled(source).render(
                variables | {"add_generation_prompt": True, "documents": None} | given["template_options"],
                messages=given["messages"],
                tools=given["tools"],
                raise_exception=_raise_exception,
                strftime_now=lambda format: midnight.strftime(format),
            )
            if len(text) > (most := _MAX_CHARACTERS + _CHARACTERS_EACH * len(request)):
                _raise_exception(f"it wrote {len(text)} characters, past the limit of {most}")
            return "text", text.encode()  # A lone surrogate is no text.
        except MemoryError:
            return "error", b"it ran past its limit of memory"
        except Exception as error:  # A template is a program, and can fail in any way.
            return "error", str(error)[:300].encode(errors="replace")


def main() -> None:
    # The parent may have ignored or blocked the signal.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    source, variables = json.loads(requests.readline())
    for line in requests:
        kind, content = _answer(source, variables, line.decode())
        answers.writelines([f"{kind} {len(content)}\n".encode(), content])
        answers.flush()


if __name__ == "__main__":
    main()
