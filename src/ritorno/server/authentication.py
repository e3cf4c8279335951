"""Requires a bearer token on everything but a few paths."""

import hashlib
import hmac
from collections.abc import Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ritorno.core.errors import RequestError
from ritorno.server.errors import error_response


class RequireApiKey:
    def __init__(self, app: ASGIApp, api_key: str, open_paths: Container[str]) -> None:
        self._open_paths = open_paths
        self._app = app
        # Digests are compared, so that not even the key's length shows in the time taken.
        self._digest = hashlib.sha256(api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if (
            scope["type"] == "http"
            and scope["path"] not in self._open_paths
            and not self._has_key(scope)
        ):
            app = error_response(
                RequestError("the API key is missing or wrong", code="invalid_api_key", status=401)
            )
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.encode("latin-1")).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"
