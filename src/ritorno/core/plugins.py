"""What other packages add through their entry points."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, Protocol

Kind = Literal["devices", "dialects", "families"]


class Plugin(Protocol):
    def load(self) -> Any: ...


@cache
def plugins(kind: Kind) -> Mapping[str, Plugin]:
    """Return the entry points in the group `ritorno.KIND`, by name. None is loaded."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=f"ritorno.{kind}")}
