"""The routes."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from samebits.engine.checks import token_ids
from samebits.server.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from samebits.server.chat import conversation_of, plan_chat
from samebits.server.completions import plan_completion
from samebits.server.refusal import Refusal
from samebits.server.served_model import ServedModel
from samebits.server.service import Exchange, Route, Service


def _tokenize(model: ServedModel, body: TokenizeBody) -> dict[str, Any]:
    if body.prompt is None:
        tokens = model.llm.encode_chat(**conversation_of(body))
    else:
        tokens = model.llm.encode_plain(body.prompt)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_length()}


def _detokenize(model: ServedModel, body: DetokenizeBody) -> dict[str, Any]:
    if len(body.tokens) > model.llm.info.context_limit:
        raise Refusal(f"there are more than the context's {model.llm.info.context_limit}", param="tokens")
    tokens = token_ids("tokens", body.tokens, model.llm.info.vocabulary)
    return {"prompt": model.llm.decode(tokens, show_special=True)}


ROUTES = {
    "/v1/chat/completions": Route(ChatBody, plan_chat),
    "/v1/completions": Route(CompletionBody, plan_completion),
    "/tokenize": Route(TokenizeBody, _tokenize),
    "/detokenize": Route(DetokenizeBody, _detokenize),
}


def _endpoint(service: Service, route: Route) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return Exchange(service, route)

    return endpoint


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, route in ROUTES.items():
        app.post(path)(_endpoint(service, route))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [service.model.card()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.model.check_name(name)
        return service.model.card()

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.engine.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refuse(_request: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        refusal = Refusal(
            f"there is no {request.method} {request.scope['path']}", HTTPStatus(error.status_code)
        )
        response = refusal.response()
        response.headers.update(error.headers or {})
        return response

    return app
