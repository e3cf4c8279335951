"""What other packages add through their entry points."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, Protocol

Kind = Literal["devices", "dialects", "families", "gguf"]


class Plugin(Protocol):
    def load(self) -> Any: ...


@cache
def plugins(kind: Kind) -> Mapping[str, Plugin]:
    """Return the entry points in the group `ritorno.KIND`, by name. None is loaded."""
    return {point.name: point for point in _entry_points().select(group=f"ritorno.{kind}")}


@cache
def _entry_points() -> Any:
    """Each search reads a file of every installed package."""
    from importlib.metadata import entry_points

    return entry_points()
