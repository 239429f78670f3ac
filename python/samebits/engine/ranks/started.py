"""Ranks on one machine. They get their sockets from this process, so nothing listens."""

import atexit
import os
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import ExitStack
from functools import partial

from samebits import _native
from samebits.engine.ranks.member import Link, take_place
from samebits.errors import DeviceError


def _gpus(size: int, first: int) -> list[int]:
    if first < 0:
        return [first] * size
    usable = next((rank for rank in range(size) if _native.why_gpu_unusable(first + rank)), size)
    if usable < size and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        raise DeviceError(
            f"{size} ranks need {size} GPUs from cuda:{first} on, but there are {usable}: "
            + _native.why_gpu_unusable(first + usable)
        )
    return [first + rank % usable for rank in range(size)]


def _start_rank(rank: int, size: int, gpu: int, processes: list[subprocess.Popen[bytes]]) -> Link:
    (data, their_data), (pulse, their_pulse) = socket.socketpair(), socket.socketpair()
    threads = max(len(os.sched_getaffinity(0)) // size, 1)
    with their_data, their_pulse:
        for end in (data, their_data, pulse, their_pulse):
            end.setblocking(True)  # Whatever the default timeout is.
        passed = their_data.fileno(), their_pulse.fileno()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __package__, *map(str, (rank, size, gpu, *passed))],
            env={"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=passed,
            start_new_session=True,  # Ctrl-C is for rank 0, which may go on.
        )
    processes.append(process)
    return data, pulse


def _kill(processes: list[subprocess.Popen[bytes]]) -> None:
    """They keep nothing, and one that hangs would not end by itself."""
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def _reap(
    watched: socket.socket, processes: list[subprocess.Popen[bytes]], ranks: "weakref.ref[_native.Ranks]"
) -> None:
    kill = partial(_kill, processes)
    atexit.register(kill)
    with watched:
        poll = select.poll()
        poll.register(watched, select.POLLHUP)
        poll.poll()
    # Rank 0 may still be finding out which of them hangs.
    while not getattr(ranks(), "has_failed", True):
        time.sleep(0.1)
    kill()
    atexit.unregister(kill)


def start(size: int, gpu: int) -> _native.Ranks:
    """The processes end with the result, with the first failure, or with this process."""
    gpus = _gpus(size, gpu)
    processes: list[subprocess.Popen[bytes]] = []
    with ExitStack() as undo:
        undo.callback(_kill, processes)
        links = [_start_rank(rank, size, gpus[rank], processes) for rank in range(1, size)]
        watched = undo.enter_context(links[0][0].dup())
        ranks = take_place(0, size, links, gpu, on_one_machine=True)
        reaped = watched, processes, weakref.ref(ranks)
        threading.Thread(target=_reap, args=reaped, name="samebits-ranks", daemon=True).start()
        undo.pop_all()
    return ranks
