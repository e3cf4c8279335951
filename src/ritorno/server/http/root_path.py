"""Serves the routes under --root-path, whether or not the proxy in front removes it."""

from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class StripRootPath:
    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._root = app, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope["path"]
        if path == self._root:  # The web page's links are relative, so it needs the slash.
            app = RedirectResponse(quote(f"{path}/"))
        elif path.startswith(f"{self._root}/"):
            scope = {**scope, "path": path.removeprefix(self._root)}
        await app(scope, receive, send)
