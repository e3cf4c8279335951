"""Builds the ASGI application from the table of routes."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from importlib import resources

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ritorno.core.errors import RitornoError
from ritorno.core.json_input import parse_json
from ritorno.server.answer import Answer
from ritorno.server.errors import error_response, json_response
from ritorno.server.http.authentication import RefuseOtherHosts, RefuseOtherOrigins, RequireApiKey
from ritorno.server.http.clients import client_of
from ritorno.server.http.forms import parse_form
from ritorno.server.http.request_ids import EchoRequestId
from ritorno.server.http.response import GeneratedResponse, finished_response
from ritorno.server.http.root_path import StripRootPath
from ritorno.server.observability.access_log import AccessLog
from ritorno.server.openapi import describe_routes
from ritorno.server.options import ServerOptions
from ritorno.server.protocols.bodies import GenerationBody
from ritorno.server.routes import MODEL_ROUTES, PROBE_PATHS, SERVER_ROUTES, ModelRoute, errors_at
from ritorno.server.server import Server

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/graphs.js": ("graphs.js", "text/javascript"),
    "/page/messages.js": ("messages.js", "text/javascript"),
    "/page/speech.js": ("speech.js", "text/javascript"),
    "/page/server.js": ("server.js", "text/javascript"),
}
_PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:"}


def create_shell(options: ServerOptions, routes: list[Route]) -> ASGIApp:
    """Add to the routes who may call them, the errors' shape, the log and the web page."""
    access = options.access
    own = [Route(path, _page_file(*file)) for path, file in _PAGE_FILES.items()]
    if options.has_openapi:
        description = cache(partial(describe_routes, options.root_path, bool(access.api_keys)))
        own.append(Route("/openapi.json", lambda request: json_response(description())))
    app = Starlette(routes=[*own, *routes])
    if access.api_keys:
        open_paths = {*PROBE_PATHS, *_PAGE_FILES, *["/metrics"] * access.has_public_metrics}
        app.add_middleware(RequireApiKey, api_keys=access.api_keys, open_paths=open_paths)
    else:
        app.add_middleware(RefuseOtherOrigins, allowed_origins=access.allowed_origins)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=access.allowed_methods,
            allow_headers=access.allowed_headers,
            allow_credentials=access.allows_credentials,
        )
    if "*" not in access.allowed_hosts:
        app.add_middleware(RefuseOtherHosts, allowed_hosts=access.allowed_hosts)
    app.add_middleware(EchoRequestId, makes_ids=options.makes_request_ids)
    for kind in (RitornoError, HTTPException, MemoryError, Exception):
        app.add_exception_handler(kind, _handle_error)
    logged = AccessLog(app, options.logs, access.api_keys)
    return StripRootPath(logged, options.root_path) if options.root_path else logged


def create_app(server: Server, options: ServerOptions) -> ASGIApp:
    routes = [
        Route(path, partial(_ask_model, server, options, route), methods=["POST"])
        for path, route in MODEL_ROUTES.items()
    ]
    routes += (
        Route(route.path, partial(route.handler, server), methods=[route.method])
        for route in SERVER_ROUTES
    )
    return create_shell(options, routes)


async def _ask_model(
    server: Server, options: ServerOptions, route: ModelRoute, request: Request
) -> Response:
    def prepare(data: bytearray) -> Response:
        content_type = request.headers.get("content-type", "")
        if route.takes_forms and content_type.lower().startswith("multipart/"):
            given = parse_form(content_type, data)
        else:
            given = parse_json(data, may_hold_media=server.takes_media)
        if issubclass(route.body, GenerationBody):
            if options.names_tokens_by_id and given.get("return_tokens_as_token_ids") is None:
                given["return_tokens_as_token_ids"] = True
            if options.forces_usage:
                given["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        model, client = server.pick(given.get("model"), route.tasks)
        if route.prompt_keys or route.takes_forms:
            client.require_room()  # Before the work of preparing it.
        answer = route.answer(given, model.for_client(client_of(request.scope)))
        if not isinstance(answer, Answer):
            return json_response(answer)
        if not answer.replies:
            return finished_response(answer)
        return GeneratedResponse(client, answer, route.errors, len(data))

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
