"""Tells clients apart by their API keys, so that no cache shows one what another has sent."""

from starlette.types import Scope

CLIENT = "ritorno.client"
"""The entry of a request's scope that has the number of its key."""


def client_of(scope: Scope) -> int | None:
    """Return None on a server that has no keys."""
    client: int | None = scope.get(CLIENT)
    return client
