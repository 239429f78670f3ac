"""A POST request's way from its body to its last byte."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from samebits.engine.llm import LLM
from samebits.errors import InvalidArgument
from samebits.server.admission import Admission, Share
from samebits.server.bodies import ModelBody
from samebits.server.engine_thread import EngineThread, Order
from samebits.server.metrics import Metrics
from samebits.server.plan import Plan, event
from samebits.server.refusal import Refusal
from samebits.server.served_model import ServedModel

Result = TypeVar("Result")

_WORKERS = 4  # Each is one more rival of the engine's thread for the GIL.
_DISCONNECTED = 499
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class Route:
    body: type[ModelBody]
    handle: Callable[[ServedModel, Any], Plan | dict[str, Any]]
    """Runs on a worker. It gives the answer, or a plan if that needs the engine."""


class Service:
    """What all requests share."""

    def __init__(self, llm: LLM, name: str, max_queue: int, client_timeout: float) -> None:
        self.engine = EngineThread(llm)
        self.model = ServedModel(llm, name, lambda: self.engine.stats.max_length)
        self.admission = Admission(max_queue, client_timeout)
        self.metrics = Metrics(self.engine, self.admission)
        self.workers = ThreadPoolExecutor(_WORKERS, "worker")


class Exchange(Response):
    """It is a response, so that all that a request holds is given back in one place, however it ends."""

    def __init__(self, service: Service, route: Route) -> None:
        super().__init__()
        self._service, self._route = service, route
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, status = self._service, int(HTTPStatus.OK)
        try:
            with service.admission.share() as share:
                request = Request(scope, receive)
                content = await service.admission.read(share, request)
                await _unless_disconnected(self._answer(content, share, _checked(send, request)), receive)
        except ClientDisconnect:
            status = _DISCONNECTED
        except Exception as error:
            refusal = _as_refusal(error)
            status = refusal.status
            if self._is_streaming:
                await send({"type": "http.response.body", "body": event(refusal.fields())})
            else:
                await refusal.response()(scope, receive, send)
        service.metrics.count_request(status)

    async def _answer(self, content: bytes, share: Share, send: Send) -> None:
        service = self._service
        body = await self._on_worker(self._route.body.parse, content)
        service.model.check_name(body.model)
        service.admission.set_choices(share, body.choices)
        plan = await self._on_worker(self._route.handle, service.model, body)
        if not isinstance(plan, Plan):
            await _send_whole(to_json(plan), send)
            return
        order = Order(plan.jobs, plan.body.stream, plan.body.wants_logprobs)
        service.engine.open(order)
        try:
            await (self._stream if order.streamed else self._collect)(plan, order, send)
        finally:
            service.engine.close(order)

    async def _collect(self, plan: Plan, order: Order, send: Send) -> None:
        while not plan.is_finished:
            plan.keep(await order.news())
        self._service.metrics.count_generations(plan.generations)
        await _send_whole(await self._on_worker(plan.whole), send)

    async def _stream(self, plan: Plan, order: Order, send: Send) -> None:
        updates = await order.news()  # Until then, a refusal can have its status.
        self._is_streaming = True
        await send({"type": "http.response.start", "status": HTTPStatus.OK.value, "headers": _STREAM_HEADERS})
        while True:
            plan.keep(updates)
            await send({"type": "http.response.body", "body": plan.chunks(updates), "more_body": True})
            if plan.is_finished:
                break
            updates = await order.news()
        self._service.metrics.count_generations(plan.generations)
        last = await self._on_worker(plan.last_chunks) if plan.body.receipt else plan.last_chunks()
        await send({"type": "http.response.body", "body": last})

    async def _on_worker(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._service.workers, work, *arguments)


async def _send_whole(content: bytes, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": HTTPStatus.OK.value, "headers": headers})
    await send({"type": "http.response.body", "body": content})


def _checked(send: Send, request: Request) -> Send:
    """Sending to a client that has left raises nothing, and after the last piece it is too late to ask."""

    async def checked_send(message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            await send({"type": "http.response.body", "more_body": True})  # Waits for the earlier pieces.
            if await request.is_disconnected():
                raise ClientDisconnect
        await send(message)

    return checked_send


async def _unless_disconnected(work: Awaitable[None], receive: Receive) -> None:
    """After the body, the only message that can be received is that of a disconnect."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    listening.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
    finally:
        listening.cancel()
    if working.cancelled():
        raise ClientDisconnect
    working.result()


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InvalidArgument):
        return Refusal(error)
    # An exception's text may quote the prompt, so the log gets only its type and place.
    place = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("uvicorn.error").error("%s in a request, at\n%s", type(error).__name__, place)
    return Refusal(f"the server failed with {type(error).__name__}", HTTPStatus.INTERNAL_SERVER_ERROR)
