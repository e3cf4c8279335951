"""The routes in front of several replicas. A request goes to one of them, or else to all."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ritorno.cluster.affinity import Wishes, wishes_of
from ritorno.cluster.fleet import Asked, Fleet
from ritorno.cluster.merging import merged_metrics, merged_reports, merged_sums
from ritorno.core.errors import EngineError, RitornoError
from ritorno.server.app import create_shell
from ritorno.server.errors import Problem, error_response
from ritorno.server.http.intake import Intake
from ritorno.server.http.response import wait_for_disconnect
from ritorno.server.options import ServerOptions
from ritorno.server.routes import PROBE_PATHS, SERVER_ROUTES, errors_at

Merge = Callable[[Sequence[bytes]], bytes]


def _first(bodies: Sequence[bytes]) -> bytes:
    return bodies[0]


_MERGES: dict[str, Merge] = {
    "first": _first,
    "metrics": merged_metrics,
    "reports": merged_reports,
    "sums": merged_sums,
}


def create_front(fleet: Fleet, options: ServerOptions) -> ASGIApp:
    intake = Intake(fleet.draining)

    async def health(request: Request) -> Response:
        return Response(status_code=200 if fleet.up and not fleet.draining.is_set() else 503)

    async def ask_one(request: Request) -> Response:
        path = request.scope["path"]
        return await intake.prepare(
            request, lambda body: _Forwarded(fleet, bytes(body), wishes_of(path, body))
        )

    async def change_adapters(request: Request) -> Response:
        asked = Asked.of(request.scope, await intake.prepare(request, bytes))
        # A client that leaves must not stop it half way.
        return _response_of(await asyncio.shield(fleet.change_adapters(asked)))

    for_all = [
        Route(
            route.path,
            change_adapters
            if route.merge == "adapters"
            else _asking_all(fleet, intake, _MERGES[route.merge]),
            methods=[route.method],
        )
        for route in SERVER_ROUTES
        if route.merge
    ]
    for_one = Route("/{path:path}", ask_one, methods=["GET", "POST", "DELETE"])
    probes = [Route(path, health, methods=["GET", "POST"]) for path in PROBE_PATHS]
    return create_shell(options, [*probes, *for_all, for_one])


def _asking_all(
    fleet: Fleet, intake: Intake, merge: Merge
) -> Callable[[Request], Awaitable[Response]]:
    async def ask_all(request: Request) -> Response:
        body = await intake.prepare(request, bytes) if request.method == "POST" else b""
        asked = Asked.of(request.scope, body)

        async def ask(number: int) -> Response:
            try:
                return _response_of([message async for message in fleet.respond(number, asked)])
            except EngineError as problem:
                return error_response(problem)

        replies = await asyncio.gather(*map(ask, fleet.numbers()))
        good = [reply for reply in replies if reply.status_code == 200]
        # A view makes do with those that answer, but a change must reach all.
        if not good or (request.method == "POST" and len(good) < len(replies)):
            return next(reply for reply in replies if reply.status_code != 200)
        return Response(merge([bytes(reply.body) for reply in good]), media_type=good[0].media_type)

    return ask_all


def _response_of(messages: Sequence[Message]) -> Response:
    start, *rest = messages
    kind = dict(start["headers"]).get(b"content-type", b"").decode() or None
    return Response(b"".join(part["body"] for part in rest), start["status"], None, kind)


class _Forwarded(Response):
    def __init__(self, fleet: Fleet, body: bytes, wishes: Wishes) -> None:
        super().__init__()
        self._fleet, self._request_body, self._wishes = fleet, body, wishes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        forwarding = asyncio.create_task(self._forward(scope, receive, send))

        async def cancel_on_disconnect() -> None:
            await wait_for_disconnect(receive)
            forwarding.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await asyncio.wait([forwarding])
        finally:
            watcher.cancel()
            forwarding.cancel()

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        fleet, start, has_begun = self._fleet, None, False
        try:
            asked = Asked.of(scope, self._request_body)
            async with aclosing(fleet.respond(fleet.choose(self._wishes), asked)) as messages:
                async for message in messages:
                    if message["type"] == "http.response.start":
                        start = message  # Held back, since an error may yet take its place.
                        continue
                    if start and not has_begun:
                        await send(start)
                    has_begun = True
                    await send(message)
                    if not message.get("more_body"):
                        return
        except RitornoError as problem:
            errors = errors_at(scope["path"])
            if has_begun:
                ending = errors.last_frames(Problem.of(problem))
                await send({"type": "http.response.body", "body": ending})
            else:
                await error_response(problem, errors)(scope, receive, send)
