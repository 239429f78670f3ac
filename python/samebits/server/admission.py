"""Bounds what the requests in flight may hold."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

from starlette.requests import Request

from samebits.server.refusal import Refusal

MAX_BODY_BYTES = 8 << 20
MAX_HELD_BYTES = 256 << 20


@dataclass
class Share:
    choices: int = 0
    size: int = 0


class Admission:
    def __init__(self, max_choices: int, client_timeout: float) -> None:
        self.held = Share()
        self._max_choices, self.client_timeout = max_choices, client_timeout

    @contextmanager
    def share(self) -> Iterator[Share]:
        """A request counts as one choice until it has been parsed."""
        share = Share()
        try:
            self.set_choices(share, 1)
            yield share
        finally:
            self.held.choices -= share.choices
            self.held.size -= share.size

    def set_choices(self, share: Share, choices: int) -> None:
        if choices > self._max_choices:
            raise Refusal(f"{choices} choices never fit the queue of {self._max_choices}", param="n")
        if self.held.choices - share.choices + choices > self._max_choices:
            raise _busy(f"the queue of {self._max_choices} choices is full")
        self.held.choices += choices - share.choices
        share.choices = choices

    async def read(self, share: Share, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        pieces = []
        try:
            async with asyncio.timeout(self.client_timeout):
                async for piece in request.stream():
                    pieces.append(piece)
                    share.size += len(piece)
                    self.held.size += len(piece)
                    _check_size(share.size)
                    if self.held.size > MAX_HELD_BYTES:
                        raise _busy(f"the requests in flight hold {MAX_HELD_BYTES} bytes")
        except TimeoutError:
            cause = f"the body did not arrive within {self.client_timeout} s"
            raise Refusal(cause, HTTPStatus.REQUEST_TIMEOUT) from None
        return b"".join(pieces)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        cause = f"the body is past the limit of {MAX_BODY_BYTES} bytes"
        raise Refusal(cause, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _busy(cause: str) -> Refusal:
    return Refusal(f"{cause}: try again later", HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")
