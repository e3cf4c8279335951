"""The ranks that run one model, as the code on each of them sees the others."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ritorno.core.errors import RitornoError

T = TypeVar("T")


class Team:
    """This one is a process that is alone. ranks/ has the leader's and a follower's."""

    failure: RitornoError | None = None
    """Once it is set, no result can be trusted."""

    def share(self, value: T, kind: Any) -> list[T]:
        """Return every rank's value of this type. All must call it at the same point."""
        return [value]

    def together(self, order: object) -> AbstractContextManager[None]:
        """On the leader, have every other rank do what the caller does under this."""
        return nullcontext()

    def on_failure(self, callback: Callable[[], object]) -> None:
        """It may be called on any thread."""

    def require_whole(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)


ALONE = Team()
