"""Errors, in the shape of each protocol."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ritorno.core.errors import RequestError, RitornoError
from ritorno.server.answer import Json, data_frame, event_frame

DONE_FRAME = b"data: [DONE]\n\n"

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_MAX_MESSAGE_CHARACTERS = 2000  # A message may quote the request.


class Problem(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        problem = cls(500, "internal error; see the server's log")
        if isinstance(error, RequestError):
            problem = cls(error.status, str(error), error.param, error.code)
        elif isinstance(error, RitornoError):
            problem = cls(500, str(error))
        elif isinstance(error, HTTPException):
            problem = cls(error.status_code, error.detail)
        elif isinstance(error, MemoryError):
            problem = cls(503, "the server has too little memory for this request now")
        message = problem.message[:_MAX_MESSAGE_CHARACTERS]
        return problem._replace(message=message.encode(errors="backslashreplace").decode())


class ErrorShape(NamedTuple):
    body: Callable[[Problem], Json]
    last_frames: Callable[[Problem], bytes]
    """What ends a stream that has begun."""


def _openai(problem: Problem) -> Json:
    status, message, param, code = problem
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _responses_event(problem: Problem) -> bytes:
    body = _openai(problem)
    return event_frame({**body["error"], **body, "type": "error", "sequence_number": 0})


def _anthropic(problem: Problem) -> Json:
    kind = _ANTHROPIC_TYPES.get(problem.status, "invalid_request_error")
    message = problem.message
    if problem.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # Agents compact their history on these words.
    return {"type": "error", "error": {"type": kind, "message": message}}


OPENAI = ErrorShape(_openai, lambda problem: data_frame(_openai(problem)) + DONE_FRAME)
RESPONSES = ErrorShape(_openai, _responses_event)
ANTHROPIC = ErrorShape(_anthropic, lambda problem: event_frame(_anthropic(problem)))


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def describe(error: Exception, shape: ErrorShape = OPENAI) -> tuple[int, Json]:
    """The status and body that tell a client of an error."""
    problem = Problem.of(error)
    return problem.status, shape.body(problem)


def error_response(error: Exception, shape: ErrorShape = OPENAI) -> Response:
    status, body = describe(error, shape)
    response = json_response(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if status == 503:
        response.headers["Retry-After"] = "1"
    return response
