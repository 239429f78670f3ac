"""Drops connections that make no progress, which uvicorn would keep for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


def connection_class(client_timeout: float) -> type[asyncio.Protocol]:
    """It is h11's, which bounds the size of headers. httptools does not."""

    class Connection(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # So what is unsent only shrinks, until writing resumes.
            self._stuck_at: object = None
            self._watch()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def resume_writing(self) -> None:
            self._stuck_at = None
            super().resume_writing()

        def _watch(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            awaits_client = unsent or self.cycle is None or self.cycle.response_complete
            state = (self.cycle, unsent) if awaits_client else None
            if state and state == self._stuck_at:
                self.transport.abort()
            self._stuck_at = state
            self._timer = self.loop.call_later(client_timeout, self._watch)

    return Connection
