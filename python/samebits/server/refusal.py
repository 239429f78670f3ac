"""What the server says instead of an answer, as OpenAI's error object."""

from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from samebits.errors import Error
from samebits.one_line import one_line

_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
}


class Refusal(Error):
    def __init__(
        self,
        cause: object,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        *,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(one_line(f"{param}: {cause}" if param else cause))
        self.status = status
        self.param = param and one_line(param)
        self.code = code

    def fields(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.fields(), self.status, _HEADERS.get(self.status))
