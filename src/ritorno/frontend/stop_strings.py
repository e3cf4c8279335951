"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """A search costs the same for ten strings of one length as for ten thousand."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = frozenset(stops)
        self._sorted = sorted(self._stops)
        self._lengths = sorted({len(stop) for stop in self._stops}, reverse=True)

    def find(self, text: str, searched: int) -> tuple[int, str] | None:
        """The start and text of the stop that ends first after `searched` characters. That rule
        does not depend on how the text was cut into pieces."""
        if self._stops:
            for end in range(searched + 1, len(text) + 1):
                for length in self._lengths:
                    if length <= end and text[end - length : end] in self._stops:
                        return end - length, text[end - length : end]
        return None

    def safe_length(self, text: str) -> int:
        """How much of the text cannot turn out to be the start of a stop."""
        if self._stops:
            for start in range(max(0, len(text) - self._lengths[0]), len(text)):
                tail = text[start:]
                at = bisect_left(self._sorted, tail)
                if at < len(self._sorted) and self._sorted[at].startswith(tail):
                    return start
        return len(text)
