"""Sends a request's X-Request-Id back with its response."""

import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = b"x-request-id"


class EchoRequestId:
    def __init__(self, app: ASGIApp, makes_ids: bool) -> None:
        self._app, self._makes_ids = app, makes_ids

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        echoed = [header for header in scope.get("headers", ()) if header[0] == _HEADER][:1]
        if self._makes_ids and not echoed:
            echoed = [(_HEADER, uuid.uuid4().hex.encode())]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *echoed]}
            await send(message)

        await self._app(scope, receive, send_with_id if echoed else send)
