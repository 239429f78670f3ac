"""The Python parsers, with the properties of what they accept. scripts/fuzz runs them under atheris."""

import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from samebits import InvalidArgument, Receipt
from samebits.cli.files import read_input_ids
from samebits.cli.prompts import read_prompts
from samebits.server.app import ROUTES
from samebits.server.bodies import Conversation
from samebits.server.chat import conversation_of
from samebits.server.refusal import Refusal

_LONGEST_REFUSAL = 1000


def _receipt(path: Path) -> None:
    receipt = Receipt.load(path)
    path.write_text(receipt.to_json())
    try:
        assert Receipt.load(path) == receipt
    except InvalidArgument as refusal:
        raise AssertionError("a receipt's own text is refused") from refusal


def _prompts(path: Path) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        entries = read_prompts(path)
    lines = [entry.labels["line"] for entry in entries]
    assert lines == sorted(lines)
    json.dumps([entry.labels for entry in entries], allow_nan=False)  # As --json repeats them.


def _tokens(path: Path) -> None:
    assert all(type(token) is int for token in read_input_ids(path))


def _request(path: Path) -> None:
    """It is accepted if any route takes it."""
    refusals = []
    for route in ROUTES.values():
        try:
            body = route.body.parse(path.read_bytes())
        except Refusal as refusal:
            refusals.append(refusal)
            refusal.response()
            continue
        if isinstance(body, Conversation):  # As a template and a receipt get it.
            json.dumps(conversation_of(body), ensure_ascii=False, allow_nan=False).encode()
    if len(refusals) == len(ROUTES):
        raise InvalidArgument(max(map(str, refusals), key=len))


TARGETS: dict[str, Callable[[Path], None]] = {
    "receipt": _receipt,
    "prompts": _prompts,
    "tokens": _tokens,
    "request": _request,
}


def accepts(target: str, content: bytes, folder: Path) -> bool:
    """False for a refusal in one short line. Any other failure, or a broken property, is raised."""
    (path := folder / "input").write_bytes(content)
    try:
        TARGETS[target](path)
    except InvalidArgument as refusal:
        line = str(refusal)
    else:
        return True
    assert len(line) <= _LONGEST_REFUSAL, line
    assert "\n" not in line, line
    return False


def main(target: str, options: list[str]) -> None:
    import atheris  # The tests replay the seeds without it.

    atheris.instrument_all()
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup([sys.argv[0], *options], lambda content: accepts(target, content, Path(folder)))
        atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
