"""Decides who may call the server: by the name that it is called by, and by an API key, or with
none, by a browser's origin."""

import hashlib
import hmac
import re
from collections.abc import Collection, Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ritorno.core.errors import RequestError
from ritorno.server.errors import error_response
from ritorno.server.http.clients import CLIENT
from ritorno.server.options import is_loopback
from ritorno.server.routes import errors_at


class RequireApiKey:
    def __init__(self, app: ASGIApp, api_keys: Collection[str], open_paths: Container[str]) -> None:
        self._open_paths = open_paths
        self._app = app
        # Digests are compared, so that not even a key's length shows in the time taken.
        self._digests = [
            hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in api_keys
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in self._open_paths:
            scope[CLIENT] = self._number_of_key(scope)
            if scope[CLIENT] is None:
                message = "the API key is missing or wrong"
                problem = RequestError(message, None, "invalid_api_key", 401)
                app = error_response(problem, errors_at(scope["path"]))
        await app(scope, receive, send)

    def _number_of_key(self, scope: Scope) -> int | None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        matches = [
            # Not its place in the list, since a cache may outlive that.
            int.from_bytes(known[:8]) >> 1
            for digest in (hashlib.sha256(key.encode("latin-1")).digest() for key in keys)
            for known in self._digests
            if hmac.compare_digest(digest, known)
        ]
        return next(iter(matches), None)


class RefuseOtherHosts:
    """A web page can have its own name resolve to loopback, and is then of the server's origin."""

    def __init__(self, app: ASGIApp, allowed_hosts: Container[str]) -> None:
        self._app, self._allowed = app, allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (host := Headers(scope=scope).get("host")):
            name = re.sub(r":\d*$", "", host.lower()).strip("[]")
            if name not in self._allowed and not is_loopback(name):
                message = f"the host {name[:200]!r} is not among --allowed-hosts"
                problem = RequestError(message, code="host_not_allowed", status=403)
                app = error_response(problem, errors_at(scope["path"]))
        await app(scope, receive, send)


class RefuseOtherOrigins:
    """A browser lets any page send a plain POST to any address, a local one too, without asking."""

    def __init__(self, app: ASGIApp, allowed_origins: Container[str]) -> None:
        self._app, self._allowed = app, allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["method"] not in ("GET", "HEAD"):
            headers = Headers(scope=scope)
            if "origin" in headers and not self._is_allowed(headers):
                message = f"the origin {headers['origin'][:200]!r} is not among --allowed-origins"
                problem = RequestError(message, code="origin_not_allowed", status=403)
                app = error_response(problem, errors_at(scope["path"]))
        await app(scope, receive, send)

    def _is_allowed(self, headers: Headers) -> bool:
        origin = headers["origin"].lower()
        # A proxy may have changed Host. A page cannot set the other two without asking first.
        own_hosts = [headers.get(name, "").lower() for name in ("host", "x-forwarded-host")]
        return (
            origin in self._allowed
            or "*" in self._allowed
            or headers.get("sec-fetch-site") == "same-origin"
            or origin.partition("://")[2] in filter(None, own_hosts)
        )
