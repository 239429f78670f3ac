"""The server's life: listening, draining, and ending after a failure."""

import asyncio
import re
import socket
from types import FrameType

import uvicorn

from samebits.errors import InvalidArgument
from samebits.server.app import make_app
from samebits.server.connection import connection_class
from samebits.server.guard import Guard, is_loopback
from samebits.server.service import Service

_BACKLOG = 4096
_SECONDS_UNHEALTHY = 2  # From a failure to the exit, so that a health check can see it.
_SECONDS_TO_SAY_SO = 0.5
_SECONDS_IDLE = 75  # Longer than clients keep an idle connection, so that they close it first.


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise InvalidArgument("the API key must be printable ASCII without spaces, and not empty")
    if api_key is None and not is_loopback(host):
        raise InvalidArgument(
            f"{host!r} is no loopback address, so it needs an API key: give --api-key or SAMEBITS_API_KEY"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, service: Service, api_key: str | None) -> None:
        config = uvicorn.Config(
            Guard(make_app(service), api_key),
            loop="asyncio",
            http=connection_class(service.admission.client_timeout),
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_SECONDS_IDLE,
        )
        super().__init__(config)
        self._service = service
        self._loop: asyncio.AbstractEventLoop | None = None

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Returns after a drain, and raises after a failure of the engine."""
        self._loop = loop = asyncio.get_running_loop()
        engine = self._service.engine
        engine.start(on_failure=lambda: loop.call_later(_SECONDS_UNHEALTHY, self._give_up))
        try:
            await super().serve(sockets)
        finally:
            self._loop = None
            engine.stop()
            self._service.workers.shutdown(cancel_futures=True)
        if engine.failure:
            raise engine.failure

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains, and the second does not wait for that."""
        if self.should_exit and self._loop:
            self._loop.call_soon_threadsafe(self._give_up)
        self.should_exit = True

    def _give_up(self) -> None:
        def disconnect() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        self.should_exit = True
        self._service.engine.refuse_all("the server was stopped")
        asyncio.get_running_loop().call_later(_SECONDS_TO_SAY_SO, disconnect)
