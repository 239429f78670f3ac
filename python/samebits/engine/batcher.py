"""Lets several calls share one engine."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from samebits import _native
from samebits.errors import Error

Result = TypeVar("Result")


class Batcher:
    """Whichever call holds the lock takes a step for all, and leaves each call's progress in its mailbox.

    So calls from several threads are batched together, and a callback may start a call of its own.
    """

    def __init__(self, model: _native.Model, options: _native.EngineOptions) -> None:
        self._engine = _native.Engine(model, options)
        self._lock = threading.RLock()
        self._in_use = False
        self._mailboxes: dict[int, deque[_native.Progress]] = {}

    # Not a context manager: Ctrl-C could come between its methods and the block, and leave the lock held.
    def use(self, action: Callable[[_native.Engine], Result]) -> Result:
        with self._lock:
            if self._in_use:
                raise Error("an LLM cannot be used from within its own step or update of weights")
            try:
                self._in_use = True
                return action(self._engine)
            finally:
                self._in_use = False

    def use_alone(self, action: Callable[[_native.Engine], Result]) -> Result:
        """First finishes the requests in flight."""

        def when_idle(engine: _native.Engine) -> Result:
            while not engine.idle():
                engine.step_into(self._mailboxes)
            return action(engine)

        return self.use(when_idle)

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

        def submit(engine: _native.Engine) -> None:
            on_start()
            for index, request in enumerate(requests):
                indices[id_ := engine.submit(request)] = index
                self._mailboxes[id_] = mailbox

        def step(engine: _native.Engine) -> None:
            if not mailbox:  # Or another call has taken the step.
                engine.step_into(self._mailboxes)

        def keep(progress: _native.Progress) -> None:
            if progress.completion:
                completions[indices[progress.id]] = progress.completion

        try:
            self.use(submit)
            while len(completions) < len(requests):
                self.use(step)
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
