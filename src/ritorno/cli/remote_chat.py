"""Streams a running server's replies to standard output."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ritorno.cli.remote import model_cards, opened, server_root
from ritorno.core.errors import RequestError


class RemoteTerminal:
    def __init__(
        self, url: str, model: str | None, api_key: str | None, **sampling: float | None
    ) -> None:
        self._root, self._api_key = server_root(url), api_key
        model = model or model_cards(self._root, api_key, "generate")[0].id
        given = {key: value for key, value in sampling.items() if value is not None}
        self._fields = {"model": model, "stream": True, **given}

    def answer(self, messages: Sequence[Mapping[str, Any]]) -> str:
        body = {**self._fields, "messages": [*map(_with_data_urls, messages)]}
        url, pieces, has_ended = f"{self._root}/v1/chat/completions", [], False
        with opened(url, self._api_key, "POST", body, RequestError) as response:
            for line in (line for line in response if line.startswith(b"data: {")):
                if error := (chunk := json.loads(line[6:])).get("error"):
                    raise RequestError(error["message"])
                for choice in chunk["choices"]:
                    pieces.append(choice["delta"].get("content") or "")
                    print(choice["delta"].get("reasoning") or "", pieces[-1], sep="", end="")
                    has_ended |= bool(choice.get("finish_reason"))
                print(end="", flush=True)
        print()
        if not has_ended:
            raise RequestError("the connection to the server broke during the reply")
        return "".join(pieces)


def _with_data_urls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    def part(given: Any) -> object:
        if isinstance(given, str):
            return {"type": "text", "text": given}
        url = f"data:image/*;base64,{base64.b64encode(given['image']).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    content = message["content"]
    return message if isinstance(content, str) else {**message, "content": [*map(part, content)]}
