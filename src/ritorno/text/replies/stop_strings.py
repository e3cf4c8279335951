"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable


class StopStrings:
    """A search costs about the same for ten strings as for ten thousand, of whatever lengths."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = frozenset(stops)
        self._held: dict[str, bool] = {}
        self._sorted = sorted(self._stops)
        self._longest = max(map(len, self._stops), default=0)
        # Each stop spelt backwards, less those that end in another. Of these, only the one that
        # sorts just before a text spelt backwards can begin it.
        self._endings: list[str] = []
        for ending in sorted(stop[::-1] for stop in self._stops):
            if not self._endings or not ending.startswith(self._endings[-1]):
                self._endings.append(ending)

    def any_holds(self, text: str) -> bool:
        if text not in self._held:
            self._held[text] = any(text in stop for stop in self._stops)
        return self._held[text]

    def find(self, text: str, searched: int) -> tuple[int, str] | None:
        """The start and text of the longest of the stops that end first after `searched`
        characters. That rule does not depend on how the text was cut into pieces."""
        for end in range(searched + 1, len(text) + 1) if self._stops else ():
            first = max(end - self._longest, 0)
            ending = text[first:end][::-1]
            if (at := bisect_right(self._endings, ending)) and ending.startswith(
                self._endings[at - 1]
            ):
                start = next(one for one in range(first, end) if text[one:end] in self._stops)
                return start, text[start:end]
        return None

    def safe_length(self, text: str) -> int:
        """How much of the text cannot turn out to be the start of a stop."""
        if self._stops:
            for start in range(max(0, len(text) - self._longest), len(text)):
                tail = text[start:]
                at = bisect_left(self._sorted, tail)
                if at < len(self._sorted) and self._sorted[at].startswith(tail):
                    return start
        return len(text)
