"""Asks a running server for its models, a profile, or graph reports, which may also be files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO
from urllib.parse import parse_qs, urlencode

import msgspec
from typer import Option

from ritorno.core.errors import ConfigError, RitornoError
from ritorno.core.fields import read_text

if TYPE_CHECKING:
    from ritorno.graphs.statistics import GraphReport

ApiKey = Annotated[
    str | None, Option(envvar="RITORNO_API_KEY", help="The server's key, if it needs one.")
]

_TIMEOUT_SECONDS = 120  # The server answers between two steps, and a step can be long.


class ModelCard(msgspec.Struct):
    """Only the id is in every server's."""

    id: str
    root: str | None = None
    parent: str | None = None
    alias_of: str | None = None
    task: str | None = None


class _Cards(msgspec.Struct):
    data: list[ModelCard]


def server_root(url: str) -> str:
    return url.rstrip("/").removesuffix("/graphs").removesuffix("/v1")


def model_cards(root: str, api_key: str | None, task: str | None = None) -> list[ModelCard]:
    """List a server's models, without their adapters and other names. There is at least one."""
    try:
        cards = msgspec.json.decode(_fetch(f"{root}/v1/models", api_key), type=_Cards).data
    except msgspec.DecodeError as problem:
        raise ConfigError(f"{root}/v1/models is not a list of models: {problem}") from None
    cards = [one for one in cards if not (one.parent or one.alias_of)]
    if not (cards := [one for one in cards if not task or one.task in (None, task)]):
        raise ConfigError(f"{root} serves no model{f' to {task}' * bool(task)}")
    return cards


def read_reports(source: str, api_key: str | None, model: str | None) -> dict[str, "GraphReport"]:
    """Return those of a server's models by name, or only that of `model`, or a file's."""
    if not source.startswith(("http://", "https://")):
        if model:
            raise ConfigError(f"--model picks one of a server's models, and {source} is a file")
        return {source: _parsed(source, read_text(Path(source), ConfigError))}
    url, _, query = source.partition("?")
    root, asked = server_root(url), [model] if model else parse_qs(query).get("model")
    names = asked or [card.id for card in model_cards(root, api_key)]
    return {
        name: _parsed(source, _fetch(f"{root}/graphs?{urlencode({'model': name})}", api_key))
        for name in names
    }


def _parsed(source: str, text: str) -> "GraphReport":
    from ritorno.graphs.statistics import GraphReport

    try:
        report: GraphReport = msgspec.json.decode(text, type=GraphReport)
    except (msgspec.DecodeError, ValueError, RecursionError) as problem:
        raise ConfigError(f"{source} is not a graph report: {problem}") from None
    return report


@contextmanager
def profiled(server: str, api_key: str | None) -> Iterator[None]:
    """The server needs --profiler-config."""
    _fetch(f"{server}/start_profile", api_key, "POST")
    try:
        yield
    finally:
        print("Profile:", _fetch(f"{server}/stop_profile", api_key, "POST"))


@contextmanager
def opened(
    url: str,
    api_key: str | None,
    method: str = "GET",
    body: object = None,
    error: type[RitornoError] = ConfigError,
) -> Iterator[BinaryIO]:
    import http.client
    import urllib.error
    import urllib.request

    try:
        data = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url, data, headers, method=method)
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        with urllib.request.urlopen(
            request, timeout=None if body else _TIMEOUT_SECONDS
        ) as response:
            yield response
    except urllib.error.HTTPError as problem:
        with problem:
            said = problem.read(1000).decode(errors="replace")
        raise error(f"cannot read {url}: {problem}: {said}") from None
    except (OSError, ValueError, http.client.HTTPException) as problem:
        if isinstance(problem, RitornoError):
            raise
        raise error(f"cannot read {url}: {problem}") from None


def _fetch(url: str, api_key: str | None, method: str = "GET") -> str:
    with opened(url, api_key, method) as response:
        return response.read().decode(errors="replace")
