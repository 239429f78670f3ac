"""The program that renders one chat template. It imports nothing of samebits, so that it starts quickly.

Jinja's sandbox keeps a template from Python and from files, but not from looping for ever or filling the
memory, even within one operator. Only a process can be held to limits on those.

Each line of stdin and stdout is JSON. First come the template and its variables, and then messages. Each
message is answered by {"text": ...} or {"error": ...}. SIGPROF ends the process when its time is up.
"""

import functools
import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_SECONDS = 0.5  # Of processor time, so that a busy machine refuses nothing more.
_MAX_BYTES = 128 << 20
_MAX_CHARACTERS = 100_000
# What each character of the message adds to those.
_SECONDS_EACH, _BYTES_EACH, _CHARACTERS_EACH = 1e-6, 64, 8


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes for HTML.


@functools.cache
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    # Like a clock (strftime_now), these would change a prompt's tokens from run to run.
    del environment.filters["random"], environment.globals["lipsum"]
    return environment.from_string(source)


@contextmanager
def _limits(characters: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    most = used + _MAX_BYTES + _BYTES_EACH * characters
    if before[0] == resource.RLIM_INFINITY or most < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
    signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS + _SECONDS_EACH * characters)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _answer(source: str, variables: dict[str, str], message: str) -> dict[str, str]:
    with _limits(len(message)):
        try:
            text = _compiled(source).render(
                variables,
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_raise_exception,
            )
            if len(text) > (most := _MAX_CHARACTERS + _CHARACTERS_EACH * len(message)):
                return {"error": f"it wrote {len(text)} characters, past the limit of {most}"}
            text.encode()  # A lone surrogate is no text.
        except MemoryError:
            return {"error": "it ran past its limit of memory"}
        except Exception as error:  # A template is a program, and can fail in any way.
            return {"error": str(error)[:300]}
    return {"text": text}


def main() -> None:
    # The parent may have ignored or blocked the signal.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    source, variables = json.loads(sys.stdin.readline())
    for line in sys.stdin:
        print(json.dumps(_answer(source, variables, json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
