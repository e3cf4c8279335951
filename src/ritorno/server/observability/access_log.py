"""Logs one line for each request, with the reason for a refusal and with no secret in it."""

import contextlib
import logging
import re
import time
from collections.abc import Collection

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ritorno.server.options import Logs

logger = logging.getLogger(__name__)

_MAX_PATH_CHARACTERS = 200
_MAX_REASON_CHARACTERS = 500
_POLL_HEADER = b"x-page-poll"  # The web page asks for its figures every second.
_URL_SECRETS = re.compile(r"(?<=://)[^/\s@\"]+(?=@)|(?<=[?&])[\w.-]+=[^\s\"'&]+")

_DETAIL = re.compile(r"^((?:\S+ ){2,}?\S+?): .*|\n.*", re.DOTALL)
_QUOTATION = re.compile(r"""(?<!\w)['"`](?:.*['"`](?!\w)|.*)""")


def _without_quotations(reason: str) -> str:
    """A refusal may repeat the request: in quotes, or in a library's words after a colon."""
    return _QUOTATION.sub("'...'", _DETAIL.sub(r"\1", reason))


class AccessLog:
    """Headers and query strings are never logged, since keys travel in them."""

    def __init__(self, app: ASGIApp, logs: Logs, secrets: Collection[str]) -> None:
        self._app, self._logs = app, logs
        self._secrets = sorted(secrets, key=len, reverse=True)
        # A secret that straddles a cut must be whole when it is looked for.
        self._margin = max(map(len, secrets), default=0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, refusal, body = time.monotonic(), 500, b"", bytearray()
        most = self._logs.body_characters

        async def receive_and_keep() -> Message:
            message = await receive()
            body.extend(message.get("body", b"")[: max(4 * most + self._margin - len(body), 0)])
            return message

        async def send_and_watch(message: Message) -> None:
            nonlocal status, refusal
            status = message.get("status", status)
            if status >= 400:
                refusal = refusal or message.get("body", b"")
            await send(message)

        try:
            await self._app(scope, receive_and_keep if most else receive, send_and_watch)
        finally:
            is_poll = scope["method"] == "GET" and _POLL_HEADER in dict(scope["headers"])
            is_wanted = self._logs.has_access_lines and not (is_poll and status == 200)
            if (is_wanted or body) and scope["path"] not in self._logs.quiet_paths:
                path = self._shown(scope["path"], _MAX_PATH_CHARACTERS)
                milliseconds = 1000 * (time.monotonic() - started)
                line = f"{(scope.get('client') or '-')[0]} {scope['method']} {path} {status}"
                line += f" {milliseconds:.0f} ms"
                with contextlib.suppress(msgspec.DecodeError, KeyError, TypeError):
                    reason = msgspec.json.decode(refusal)["error"]["message"]
                    reason = reason if most else _without_quotations(reason)
                    line += f": {self._shown(reason, _MAX_REASON_CHARACTERS)}"
                if body:
                    line += f"; body: {self._shown(body.decode(errors='replace'), most)}"
                logger.info("%s", line)

    def _shown(self, text: str, most: int) -> str:
        """A client's text can neither start a line of its own nor reach the terminal."""
        text = text[: most + self._margin]
        for secret in self._secrets:
            text = text.replace(secret, "*" * len(secret))
        text = _URL_SECRETS.sub("***", text)[:most]
        return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
