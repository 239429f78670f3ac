"""Steps the engine on a thread of its own. It never waits for a client."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from http import HTTPStatus

from samebits.engine.llm import LLM
from samebits.engine.request import Job
from samebits.engine.streams import Streams, Update
from samebits.errors import Error, InvalidArgument
from samebits.server.refusal import Refusal

_STATS_SECONDS = 0.1

Updates = list[tuple[int, Update]]
"""Each with the index of its job."""


class Order:
    """A request's jobs, and the updates that its client has yet to get. It belongs to the event loop."""

    def __init__(self, jobs: Sequence[Job], streamed: bool, logprobs: bool) -> None:
        self.jobs, self.streamed, self.logprobs = jobs, streamed, logprobs
        self.ids: list[int] = []
        """For the engine's thread alone."""
        self._updates: Updates = []
        self._refusal: Refusal | None = None
        self._news = asyncio.Event()

    async def news(self) -> Updates:
        """The first call returns once the engine has taken the jobs, perhaps with no update."""
        await self._news.wait()
        self._news.clear()
        if self._refusal:
            raise self._refusal
        updates, self._updates = self._updates, []
        return updates

    def accept(self) -> None:
        self._news.set()

    def refuse(self, refusal: Refusal) -> None:
        self._refusal = self._refusal or refusal
        self._news.set()

    def add(self, index: int, update: Update) -> None:
        if update.error:
            is_clients = isinstance(update.error, InvalidArgument)
            status = HTTPStatus.BAD_REQUEST if is_clients else HTTPStatus.INTERNAL_SERVER_ERROR
            self.refuse(Refusal(update.error, status))
        self._updates.append((index, update))
        self._news.set()


def _deliver(deliveries: Iterable[tuple[Order, int, Update]]) -> None:
    for order, index, update in deliveries:
        order.add(index, update)


class EngineThread:
    """Its public methods are for the event loop."""

    def __init__(self, llm: LLM) -> None:
        self.failure: Error | None = None
        self.stats = llm.stats()
        self._stats_due = 0.0
        self.generated_tokens = 0
        self._llm = llm
        self._open: set[Order] = set()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._streams = Streams(llm)
        self._places: dict[int, tuple[Order, int]] = {}
        self._thread = threading.Thread(target=self._run, name="engine")

    def start(self, on_failure: Callable[[], object]) -> None:
        self._on_loop, self._on_failure = asyncio.get_running_loop().call_soon_threadsafe, on_failure
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def check_health(self) -> None:
        if self.failure:
            raise Refusal(self.failure, HTTPStatus.SERVICE_UNAVAILABLE)

    def open(self, order: Order) -> None:
        self.check_health()
        self._open.add(order)
        self._commands.put(partial(self._submit, order))

    def close(self, order: Order) -> None:
        """Whatever is left of it is cancelled before the next step."""
        self._open.discard(order)
        self._commands.put(partial(self._cancel, order))

    def refuse_all(self, cause: object) -> None:
        for order in self._open:
            order.refuse(Refusal(cause, HTTPStatus.SERVICE_UNAVAILABLE))

    def _fail(self, error: BaseException) -> None:
        cause = error if isinstance(error, Error) else repr(error)
        self.failure = Error(f"the engine has failed: {cause}")
        self.refuse_all(self.failure)
        self._on_failure()

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            while self._obey():
                self._step()
        except BaseException as error:
            self._on_loop(self._fail, error)

    def _obey(self) -> bool:
        """Runs the commands that have come, and waits for more while there is no job. False means stop."""
        while not self._commands.empty() or not self._places:
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _submit(self, order: Order) -> None:
        try:
            for index, job in enumerate(order.jobs):
                order.ids.append(self._streams.submit(job, logprobs=order.streamed and order.logprobs))
                self._places[order.ids[-1]] = order, index
        except InvalidArgument as error:
            self._cancel(order)
            self.stats = self._llm.stats()  # Its max_length may have been too hopeful.
            self._on_loop(order.refuse, Refusal(error))
        else:
            self._on_loop(order.accept)

    def _cancel(self, order: Order) -> None:
        if running := [id_ for id_ in order.ids if self._places.pop(id_, None)]:
            for id_ in running:
                self._streams.cancel(id_)
            self._refresh_stats()

    def _step(self) -> None:
        deliveries = []
        for update in self._streams.step():
            has_ended = update.result or update.error
            order, index = self._places.pop(update.id) if has_ended else self._places[update.id]
            self.generated_tokens += len(update.tokens)
            if has_ended or order.streamed:
                deliveries.append((order, index, update))
        self._refresh_stats()
        if deliveries:  # The loop is woken once, and works while the next step runs.
            self._on_loop(_deliver, deliveries)

    def _refresh_stats(self) -> None:
        """Not after every step, since they may take a call of the GPU's driver."""
        if not self._places or time.monotonic() > self._stats_due:
            self.stats, self._stats_due = self._llm.stats(), time.monotonic() + _STATS_SECONDS
