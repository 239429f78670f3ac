"""The processes that divide a model. They are started here, or were by a launcher such as torchrun."""

import os
import threading
import weakref

from samebits import _native
from samebits.engine.checks import whole_number
from samebits.engine.ranks import launched, started

MAX_RANKS = 64

_lock = threading.Lock()
_running: weakref.WeakValueDictionary[tuple[int, int, int], _native.Ranks] = weakref.WeakValueDictionary()


def ranks_for(size: int, gpu: int) -> _native.Ranks | None:
    """Models with the same count and device share them, so that their collectives never cross.

    Under a launcher, it returns only on rank 0. The others do as that says, and then exit.
    """
    if whole_number("ranks", size, 1, MAX_RANKS) == 1:
        return None
    with _lock:
        if launched.is_launched(size):
            return launched.join(size, gpu)
        key = os.getpid(), size, gpu
        ranks = _running.get(key)
        if ranks is None or ranks.has_failed:
            ranks = _running[key] = started.start(size, gpu)
        return ranks
