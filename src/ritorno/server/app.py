"""Builds the ASGI application from the table of routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib import resources

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ritorno.core.errors import RitornoError
from ritorno.core.json_input import parse_json
from ritorno.server.answer import Answer
from ritorno.server.authentication import RefuseOtherOrigins, RequireApiKey
from ritorno.server.engine_client import EngineClient
from ritorno.server.errors import error_response, json_response
from ritorno.server.handlers import Server
from ritorno.server.intake import Intake
from ritorno.server.options import Access
from ritorno.server.profiling import Profiler
from ritorno.server.request_ids import EchoRequestId
from ritorno.server.response import GeneratedResponse
from ritorno.server.routes import MODEL_ROUTES, SERVER_ROUTES, ModelRoute, errors_at
from ritorno.server.served_model import ServedModel

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/graphs.js": ("graphs.js", "text/javascript"),
    "/page/server.js": ("server.js", "text/javascript"),
}
_PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:"}


def create_shell(access: Access, routes: list[Route]) -> Starlette:
    """Adds to the routes who may call them, the errors' shape and the web page."""
    page = [Route(path, _page_file(*file)) for path, file in _PAGE_FILES.items()]
    app = Starlette(routes=[*page, *routes])
    if access.api_keys:
        open_paths = {"/health", *_PAGE_FILES}
        app.add_middleware(RequireApiKey, api_keys=access.api_keys, open_paths=open_paths)
    else:
        app.add_middleware(RefuseOtherOrigins, allowed_origins=access.allowed_origins)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    app.add_middleware(EchoRequestId)
    for kind in (RitornoError, HTTPException, MemoryError, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


def create_app(
    model: ServedModel, client: EngineClient, access: Access, profiler: Profiler | None = None
) -> Starlette:
    server = Server(model, client, Intake(client.draining), profiler)
    routes = [
        Route(path, partial(_ask_model, server, route), methods=["POST"])
        for path, route in MODEL_ROUTES.items()
    ]
    routes += (
        Route(route.path, partial(route.handler, server), methods=[route.method])
        for route in SERVER_ROUTES
    )
    return create_shell(access, routes)


async def _ask_model(server: Server, route: ModelRoute, request: Request) -> Response:
    def prepare(data: bytearray) -> Response:
        if route.prompt_keys:
            server.client.require_room()  # Before the work of preparing it.
        given = parse_json(data, may_hold_images=server.model.text.prompts.takes_images)
        answer = route.answer(given, server.model)
        if isinstance(answer, Answer):
            return GeneratedResponse(server.client, answer, route.errors, len(data))
        return json_response(answer)

    return await server.intake.prepare(request, prepare)


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def send(request: Request) -> Response:
        content = (resources.files("ritorno.server") / "page" / name).read_bytes()
        return Response(content, media_type=media_type, headers=_PAGE_POLICY)

    return send


async def _handle_error(request: Request, problem: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(problem, HTTPException):
        detail = f"{problem.detail}: there is no route {request.method} {path[:200]}"
        problem = HTTPException(problem.status_code, detail, problem.headers)
    return error_response(problem, errors_at(path))
