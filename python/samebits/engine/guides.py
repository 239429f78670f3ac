"""Gives the engine the masks of requests that have a schema or a grammar."""

import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Sequence

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.text.grammars import Matcher

_MAX_THREADS = 8
_AHEAD = 512  # Masks of forced tokens that wait in memory. A step scores no more.


class Guide:
    """One request's masks. If its grammar fails, a mask that allows nothing ends it."""

    def __init__(self, start: Matcher, stop_tokens: Sequence[int], forced: Sequence[int] = ()) -> None:
        self.masks = _native.TokenMasks()
        self.failure: str | None = None
        self._start = start
        self._matcher: Matcher | None = None  # A request that waits needs none of its own yet.
        self._stop_tokens = stop_tokens
        self._forced = forced
        self._reported = self._taken = 0
        self._lock = threading.Lock()
        self.masks.put(start.mask(stop_tokens))

    def follow(self, tokens: Sequence[int]) -> None:
        """Takes the request's new tokens. Forced ones are known beforehand, so their masks run ahead."""
        with self._lock:
            self._reported += len(tokens)
            if self._forced:
                tokens = self._forced[self._taken : min(self._reported + _AHEAD, len(self._forced) - 1)]
            for token in tokens:
                self._taken += 1
                self.masks.put(self._mask_after(token))

    def release(self) -> None:
        """Once the request has ended. A matcher can hold megabytes."""
        self._matcher = None

    def _mask_after(self, token: int) -> bytes:
        try:
            if self.failure is None:
                self._matcher = matcher = self._matcher or self._start.copy()
                matcher.take(token)
                return matcher.mask(self._stop_tokens)
        except Exception as error:  # Whatever it is, the request must not wait for ever.
            self.failure = str(error) if isinstance(error, InvalidArgument) else repr(error)
        return b""


class GuidedMailbox:
    """Takes the progress of guided requests. Its threads pass that on, and then make the next mask.

    So masks are made during the next step, and keep coming even while the caller is busy or waits.
    """

    def __init__(self, mailbox: deque[_native.Progress]) -> None:
        self.guides: dict[int, Guide] = {}
        """By request."""
        self._queue: queue.SimpleQueue[_native.Progress | None] = queue.SimpleQueue()
        self.append = self._queue.put  # No Python runs in it, so Ctrl-C cannot come in between.
        count = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self._stop = weakref.finalize(self, _stop, self._queue, count)
        arguments = self._queue, self.guides, mailbox
        self._threads = [threading.Thread(target=_work, args=arguments, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Returns when all that it took has been passed on."""
        self.guides.clear()
        self._stop()
        for thread in self._threads:
            thread.join()


def _stop(arrivals: "queue.SimpleQueue[_native.Progress | None]", threads: int) -> None:
    for _ in range(threads):
        arrivals.put(None)


def _work(
    arrivals: "queue.SimpleQueue[_native.Progress | None]",
    guides: dict[int, Guide],
    mailbox: deque[_native.Progress],
) -> None:
    while progress := arrivals.get():
        mailbox.append(progress)
        if (guide := guides.get(progress.id)) and progress.completion:
            guide.release()
        elif guide:
            guide.follow(progress.tokens)
