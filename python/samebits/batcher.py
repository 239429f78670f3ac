"""Lets several calls share one engine."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from samebits import _native
from samebits.errors import Error


class Batcher:
    """Whichever call holds the lock takes a step for all, and leaves each call's progress in its mailbox.

    So calls from several threads are batched together, and a callback may start a call of its own.
    """

    def __init__(self, model: _native.Model, options: _native.EngineOptions) -> None:
        self._engine = _native.Engine(model, options)
        self._lock = threading.RLock()
        self._in_use = False
        self._mailboxes: dict[int, deque[_native.Progress]] = {}

    @contextmanager
    def engine(self) -> Iterator[_native.Engine]:
        with self._lock:
            if self._in_use:
                raise Error("an LLM cannot be used from within its own step or update of weights")
            try:
                self._in_use = True
                yield self._engine
            finally:
                self._in_use = False

    @contextmanager
    def alone(self) -> Iterator[_native.Engine]:
        """Finishes the requests in flight, and holds back new ones during the block."""
        with self.engine() as engine:
            while not engine.idle():
                engine.step_into(self._mailboxes)
            yield engine

    def run(
        self,
        requests: Sequence[_native.Request],
        completions: dict[int, _native.Completion],
        on_start: Callable[[], object] = lambda: None,
        on_progress: Callable[[int, _native.Progress], object] = lambda *_: None,
    ) -> None:
        """Fills `completions` by index. If this raises, they are all that had ended; the rest are cancelled.

        Args:
            on_start: Called as the requests are submitted, with no update of weights in between.
        """
        mailbox: deque[_native.Progress] = deque()
        indices: dict[int, int] = {}

        def keep(progress: _native.Progress) -> None:
            if progress.completion:
                completions[indices[progress.id]] = progress.completion

        try:
            with self.engine() as engine:
                on_start()
                for index, request in enumerate(requests):
                    indices[id_ := engine.submit(request)] = index
                    self._mailboxes[id_] = mailbox
            while len(completions) < len(requests):
                with self.engine() as engine:
                    if not mailbox:  # Or another call has taken the step.
                        engine.step_into(self._mailboxes)
                while mailbox:
                    keep(mailbox[0])
                    progress = mailbox.popleft()
                    on_progress(indices[progress.id], progress)
        finally:
            with self._lock:
                for id_ in indices:
                    self._mailboxes.pop(id_, None)
                    self._engine.cancel(id_)
            for progress in mailbox:
                keep(progress)

    def complete(self, requests: Sequence[_native.Request]) -> list[_native.Completion]:
        completions: dict[int, _native.Completion] = {}
        self.run(requests, completions)
        return [completions[index] for index in range(len(requests))]
