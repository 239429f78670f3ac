"""Ranks that torchrun has started, or anything that sets its variables. They connect to rank 0 over TCP."""

import hmac
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from functools import cache

from samebits import _native
from samebits.engine.ranks.member import Link, take_place
from samebits.errors import DeviceError, InvalidArgument

KEY = "SAMEBITS_RANKS_KEY"
_PATIENCE = 600
_GREETING_SECONDS = 5
_NONCE = 32


def is_launched(size: int) -> bool:
    if "RANK" not in os.environ or (launched := os.environ.get("WORLD_SIZE", "1")) == "1":
        return False
    if launched != str(size):
        raise InvalidArgument(f"ranks is {size}, but the launcher's WORLD_SIZE is {launched}")
    return True


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise InvalidArgument(f"ranks under a launcher need {name} in the environment of each")
    return value


def _number(name: str, limit: int) -> int:
    if not (value := _variable(name)).isdecimal() or int(value) >= limit:
        raise InvalidArgument(f"{name} must be a whole number below {limit}, not {value!r}")
    return int(value)


def _greet(connection: socket.socket, key: bytes, own: bytes) -> bytes | None:
    """Each end proves that it knows the key. Gives the two bytes that the other has named itself by."""
    with connection.makefile("rb", buffering=0) as raw:

        def trade(sent: bytes) -> bytes:
            connection.sendall(sent)
            received = b""
            while len(received) < len(sent) and (more := raw.read(len(sent) - len(received))):
                received += more
            return received

        ours = own + secrets.token_bytes(_NONCE)
        theirs = trade(ours)
        proof = trade(hmac.digest(key, ours + theirs, "sha256"))
    is_known = theirs[:2] != own and hmac.compare_digest(proof, hmac.digest(key, theirs + ours, "sha256"))
    return theirs[:2] if is_known else None


def _settled(connection: socket.socket) -> socket.socket:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _accept_all(address: tuple[str, int], size: int, key: bytes) -> list[Link]:
    awaited = {bytes([rank, role]) for rank in range(1, size) for role in (0, 1)}
    arrived: dict[bytes, socket.socket] = {}
    deadline = time.monotonic() + _PATIENCE
    with socket.create_server(address, backlog=2 * size) as server, ExitStack() as undo:
        server.settimeout(1)
        while missing := awaited - arrived.keys():
            if time.monotonic() > deadline:
                raise DeviceError(f"rank {min(missing)[0]} has not connected within {_PATIENCE} s")
            with suppress(TimeoutError, ConnectionError), ExitStack() as stranger:
                connection = stranger.enter_context(server.accept()[0])
                connection.settimeout(_GREETING_SECONDS)
                if (name := _greet(connection, key, bytes(2))) in missing and name:
                    arrived[name] = _settled(connection)
                    undo.push(stranger.pop_all())
        undo.pop_all()
    return [(arrived[bytes([rank, 0])], arrived[bytes([rank, 1])]) for rank in range(1, size)]


def _connect(address: tuple[str, int], key: bytes, name: bytes) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), ExitStack() as undo:
            connection = undo.enter_context(socket.create_connection(address, _PATIENCE))
            if _greet(connection, key, name) != bytes(2):
                raise InvalidArgument(f"rank 0 has another {KEY} than rank {name[0]}")
            undo.pop_all()
            return _settled(connection)
        time.sleep(0.1)
    raise DeviceError(f"rank 0 has not listened at {address[0]}:{address[1]} within {_PATIENCE} s")


@cache
def _join(size: int, on_gpus: bool) -> _native.Ranks:
    rank, key = _number("RANK", size), os.fsencode(_variable(KEY))
    gpu = _number("LOCAL_RANK", size) if on_gpus else -1
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    host = "127.0.0.1" if on_one_machine else _variable("MASTER_ADDR")
    address = host, _number("MASTER_PORT", 65535) + 1  # The launcher has the port itself.
    if rank == 0:
        return take_place(0, size, _accept_all(address, size, key), gpu, on_one_machine)
    data, pulse = (_connect(address, key, bytes([rank, role])) for role in (0, 1))
    # Or it would wait for many minutes if rank 0's machine vanished.
    pulse.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 20_000)
    _native.follow(take_place(rank, size, [(data, pulse)], gpu, on_one_machine))
    raise SystemExit


def join(size: int, gpu: int) -> _native.Ranks:
    """They cannot be started again, so they last as long as the process."""
    return _join(size, gpu >= 0)
