"""When each step ran and how, in the JSON trace format that Perfetto opens."""

from typing import Any

MAX_EVENTS = 1_000_000


class Timeline:
    def __init__(self) -> None:
        self._events: list[tuple[str, int, float, float]] = []

    def add(self, name: str, tokens: int, start_seconds: float, end_seconds: float) -> None:
        if len(self._events) < MAX_EVENTS:
            self._events.append((name, tokens, start_seconds, end_seconds))

    def trace(self) -> dict[str, Any]:
        track = {"ph": "X", "pid": 0, "tid": 0}
        events = [
            {
                "name": name,
                "ts": start * 1e6,
                "dur": (end - start) * 1e6,
                "args": {"tokens": tokens},
                **track,
            }
            for name, tokens, start, end in self._events
        ]
        return {"traceEvents": events}
