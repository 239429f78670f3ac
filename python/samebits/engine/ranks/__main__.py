"""A rank that rank 0 has started."""

import socket
import sys
from contextlib import suppress

from samebits import _native
from samebits.engine.ranks.member import take_place
from samebits.errors import Error

rank, size, gpu, data, pulse = map(int, sys.argv[1:])
link = socket.socket(fileno=data), socket.socket(fileno=pulse)
with suppress(Error):  # Rank 0 reports it.
    _native.follow(take_place(rank, size, [link], gpu, on_one_machine=True))
