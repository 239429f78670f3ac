"""What any rank does to take its place."""

import os
import socket
from collections.abc import Sequence
from importlib import metadata

from samebits import _native

Link = tuple[socket.socket, socket.socket]
"""For data, and for the pulse."""

_NCCL = "libnccl.so.2"


def nccl_library() -> str:
    """NVIDIA's wheel if it is installed, and otherwise the system's."""
    for wheel in metadata.distributions(name="nvidia-nccl-cu13"):
        return str(wheel.locate_file(f"nvidia/nccl/lib/{_NCCL}"))
    return _NCCL


def take_place(rank: int, size: int, links: Sequence[Link], gpu: int, on_one_machine: bool) -> _native.Ranks:
    """Returns when all ranks have agreed."""
    keeps_to_loopback = gpu >= 0 and on_one_machine and "NCCL_SOCKET_IFNAME" not in os.environ
    if keeps_to_loopback:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    try:
        library = nccl_library() if gpu >= 0 else ""
        sockets = [(data.detach(), pulse.detach()) for data, pulse in links]
        return _native.Ranks(rank, size, sockets, gpu, on_one_machine, _native.VERSION, library)
    finally:
        if keeps_to_loopback:
            del os.environ["NCCL_SOCKET_IFNAME"]
