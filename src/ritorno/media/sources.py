"""Gets the bytes that a URL of media names, from the places that the operator allows."""

import base64
import binascii
import http.client
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.request_limits import MAX_MEDIA_BYTES, MAX_MEDIA_FETCH_SECONDS

_MAX_URL_CHARACTERS = 1 << 16  # Of one that is not a data URL, and of a data URL's header.
_DECODED_CHARACTERS = 1 << 18


class MediaSources:
    def __init__(self, config: EngineConfig) -> None:
        hosts = config.allowed_media_domains or []
        names = hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts
        self._hosts = {name.lower() for name in names}
        self._folder = None
        if config.allowed_local_media_path:
            self._folder = Path(config.allowed_local_media_path).expanduser().resolve()
            if not self._folder.is_dir():
                raise ConfigError(f"--allowed-local-media-path {self._folder} is not a folder")

    def read(self, url: str) -> bytes:
        scheme = url[:6].partition(":")[0].lower()
        try:
            if scheme == "data":
                return _decode(url)
            if len(url) > _MAX_URL_CHARACTERS:
                raise RequestError(f"its URL is over {_MAX_URL_CHARACTERS:,} characters")
            data = self._read_file(url) if scheme == "file" else self._fetch(url)
        except (OSError, ValueError, http.client.HTTPException) as problem:
            if isinstance(problem, RequestError):
                raise
            raise RequestError(f"it cannot be read: {problem}") from None
        if len(data) > MAX_MEDIA_BYTES:
            raise RequestError(f"it is over {MAX_MEDIA_BYTES:,} bytes")
        return data

    def check_host(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise RequestError("its URL must begin with data:, http:, https: or file:")
        # Libraries disagree about which part of such a URL is the host.
        if "@" in parts.netloc or "\\" in parts.netloc:
            raise RequestError("its URL may have no user name")
        if parts.hostname not in self._hosts:
            raise RequestError(
                f"the host {parts.hostname!r} is not among --allowed-media-domains; send a data URL"
            )

    def _fetch(self, url: str) -> bytes:
        self.check_host(url)
        deadline = time.monotonic() + MAX_MEDIA_FETCH_SECONDS
        opener = urllib.request.build_opener(_CheckedRedirects(self))
        data = bytearray()
        with opener.open(url, timeout=MAX_MEDIA_FETCH_SECONDS) as response:
            while len(data) <= MAX_MEDIA_BYTES and (piece := response.read1(1 << 20)):
                data += piece
                if time.monotonic() > deadline:
                    raise RequestError(f"fetching it took over {MAX_MEDIA_FETCH_SECONDS} seconds")
        return bytes(data)

    def _read_file(self, url: str) -> bytes:
        if self._folder is None:
            raise RequestError("files are not read without --allowed-local-media-path")
        path = Path(urllib.request.url2pathname(urllib.parse.urlsplit(url).path)).resolve()
        if not path.is_relative_to(self._folder):
            raise RequestError("it is outside --allowed-local-media-path")
        if not path.is_file():
            raise RequestError("there is no such file")
        with path.open("rb") as file:
            return file.read(MAX_MEDIA_BYTES + 1)


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, sources: MediaSources) -> None:
        self._sources = sources

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        _, response, *_, url = arguments
        response.close()  # Its body could be endless.
        self._sources.check_host(url)
        return super().redirect_request(*arguments)


def _decode(url: str) -> bytes:
    header = url[:_MAX_URL_CHARACTERS].partition(",")[0]
    if not header.lower().endswith(";base64"):
        raise RequestError("its data URL must be in base64, as in data:image/png;base64,...")
    try:
        return b"".join(_decoded_pieces(url, len(header) + 1))
    except (binascii.Error, ValueError):
        raise RequestError("its data URL is not valid base64") from None


def _decoded_pieces(url: str, start: int) -> Iterator[bytes]:
    """Piece by piece, so that a large URL is not copied again and again and other threads can run.
    Tools wrap lines, escape characters, use the URL-safe alphabet and leave out the padding."""
    held = ""
    while start < len(url):
        end = start + _DECODED_CHARACTERS
        if (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        text = held + "".join(urllib.parse.unquote(url[start:end]).split())
        digits = text.rstrip("=")
        whole = len(digits) - len(digits) % 4
        yield base64.b64decode(digits[:whole], altchars="-_", validate=True)
        held, start = text[whole : len(digits) + 1], end
    held = held.rstrip("=")
    yield base64.b64decode(held + "=" * (-len(held) % 4), altchars="-_", validate=True)
