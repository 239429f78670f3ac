"""Lets several calls share one engine."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from samebits import _native
from samebits.engine.guides import GuidedMailbox
from samebits.engine.request import Job
from samebits.errors import Error

Result = TypeVar("Result")


class Batcher:
    """Whichever call holds the lock takes a step for all, and leaves each call's progress in its mailbox.

    So calls from several threads are batched together, and a callback may start a call of its own.
    """

    def __init__(self, model: _native.Model, options: _native.EngineOptions) -> None:
        self._make_engine = partial(_native.Engine, model, options)
        self._made: _native.Engine | None = self._make_engine()
        self._lock = threading.RLock()
        self._in_use = False
        self._mailboxes: dict[int, Any] = {}
        """For each request, what its progress is appended to."""

    @property
    def _engine(self) -> _native.Engine:
        if self._made is None:
            self._made = self._make_engine()
        return self._made

    def release(self) -> None:
        """Drops the engine, with all that it holds. The next use makes another."""
        with self._lock:
            # Another engine would give their ids to new requests.
            if self._in_use or self._mailboxes:
                raise Error("the cache cannot be released while a call of the LLM is running")
            self._made = None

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
        jobs: Sequence[Job],
        completions: dict[int, _native.Completion],
        on_start: Callable[[], object] = lambda: None,
        on_progress: Callable[[int, _native.Progress], bool] = lambda *_: False,
        on_end: Callable[[int], object] = lambda _: None,
    ) -> None:
        """Fills `completions` by index. If this raises, they are all that had ended; the rest are cancelled.

        Args:
            on_start: Called as the jobs are submitted, with no update of weights in between.
            on_progress: If it returns True, the job is ended where it is.
        """
        caller = Caller(self)
        mailbox = caller.mailbox
        indices: dict[int, int] = {}

        def submit(engine: _native.Engine) -> None:
            on_start()
            for index, job in enumerate(jobs):
                indices[caller.submit(engine, job)] = index

        def keep(progress: _native.Progress) -> None:
            if progress.completion:
                completions[indices[progress.id]] = progress.completion

        try:
            self.use(submit)
            while len(completions) < len(jobs):
                caller.step()
                while mailbox:
                    index = indices[mailbox[0].id]
                    had_ended = index in completions
                    keep(mailbox[0])
                    progress = mailbox.popleft()
                    if had_ended:
                        continue
                    if on_progress(index, progress) and (reached := caller.stop(progress.id)):
                        completions[index] = reached
                    if index in completions:
                        on_end(index)
        finally:
            caller.close()
            for progress in mailbox:
                keep(progress)

    def complete(self, jobs: Sequence[Job]) -> list[_native.Completion]:
        completions: dict[int, _native.Completion] = {}
        self.run(jobs, completions)
        return [completions[index] for index in range(len(jobs))]


class Caller:
    """One caller's requests among all those of a batcher."""

    def __init__(self, batcher: Batcher) -> None:
        self.mailbox: deque[_native.Progress] = deque()
        self._batcher = batcher
        self._ids: set[int] = set()
        self._guided: GuidedMailbox | None = None

    def submit(self, engine: _native.Engine, job: Job) -> int:
        """Within the batcher's `use`."""
        if job.guide and not self._guided:
            self._guided = GuidedMailbox(self.mailbox)
        self._ids.add(id_ := engine.submit(job.request))
        self._batcher._mailboxes[id_] = self.mailbox
        if job.guide and self._guided:
            self._guided.guides[id_] = job.guide
            self._batcher._mailboxes[id_] = self._guided
        return id_

    def step(self) -> None:
        def step(engine: _native.Engine) -> None:
            if not self.mailbox:  # Or another caller has taken the step.
                engine.step_into(self._batcher._mailboxes)

        self._batcher.use(step)

    def stop(self, id_: int) -> _native.Completion | None:
        """What the request had reached. None if it has ended, and its completion comes by mail."""
        return self._batcher.use(lambda engine: engine.cancel(id_))

    def drop(self, id_: int) -> None:
        with self._batcher._lock:
            self._batcher._mailboxes.pop(id_, None)
            self._batcher._engine.cancel(id_)
        self._ids.discard(id_)
        if self._guided:
            self._guided.guides.pop(id_, None)

    def close(self) -> None:
        """Cancels its requests. The mailbox then has all that they reported."""
        with self._batcher._lock:
            for id_ in list(self._ids):
                self.drop(id_)
        if self._guided:
            self._guided.close()
