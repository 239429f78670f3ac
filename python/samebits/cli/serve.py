import argparse
import gc
import importlib.util
import json
import os
import resource
import signal
import sys

from samebits.cli.model import (
    add_engine_arguments,
    add_model_arguments,
    engine_options,
    load_model,
    model_facts,
    note,
    note_what_ran,
    positive,
)
from samebits.errors import Error

SUMMARY = "Serve a model to OpenAI's clients."

_EXTRA = ("fastapi", "llguidance", "prometheus_client", "uvicorn")
_MAX_PORT = 65535
# After each step the engine's thread waits for the GIL, by default for up to 5 ms.
_SWITCH_SECONDS = 0.0002


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > _MAX_PORT:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to {_MAX_PORT}, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("the server's options").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s. Beyond loopback it needs an API key")
    add("--port", type=_port, default=8000, help="default: %(default)s. 0 takes a free one")
    add("--api-key", metavar="KEY", help="what clients must send (default: $SAMEBITS_API_KEY, or none)")
    add("--name", help="what clients call the model (default: MODEL)")
    add(
        "--max-queue",
        type=positive,
        default=2048,
        metavar="N",
        help="the most choices in flight (default: %(default)s)",
    )
    add(
        "--client-timeout",
        type=positive,
        default=60,
        metavar="SECONDS",
        help="for a client to send its request, or to read on (default: %(default)s)",
    )
    add_engine_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if missing := [package for package in _EXTRA if not importlib.util.find_spec(package)]:
        raise Error(f"serve needs {', '.join(missing)}: pip install 'samebits[server]'")
    from samebits.server.service import Service
    from samebits.server.serving import Server, listen, url_of

    api_key = os.environ.get("SAMEBITS_API_KEY") if arguments.api_key is None else arguments.api_key
    # Before the model loads, which may take minutes.
    with listen(arguments.host, arguments.port, api_key) as listener:
        llm = load_model(arguments, **engine_options(arguments))
        service = Service(
            llm, arguments.name or arguments.model, arguments.max_queue, arguments.client_timeout
        )
        server = Server(service, api_key)
        _prepare_process()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, server.handle_exit)

        url, model = url_of(listener), service.model
        if arguments.json:
            facts = {"url": url, "model": model.name, "system_fingerprint": model.fingerprint}
            print(json.dumps(facts | model_facts(llm)), flush=True)
        else:
            note_what_ran(llm, arguments.device, {})
            note(f"serving {model.name} at {url}/v1, system_fingerprint {model.fingerprint}")
        server.run([listener])
    return 0


def _prepare_process() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A connection takes one.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # Or each full collection would walk all that was imported, while every stream waits.
