"""Derives a step of any size from the recording of the largest, so that a model is traced once."""

from collections.abc import Callable, Sequence
from typing import Any

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Launch
from ritorno.ir.nested_buffers import builder_of, parts_of


class Resizer:
    """Lists once what differs from size to size, since capture makes thousands of launches."""

    def __init__(self, largest: Sequence[Launch]) -> None:
        self._largest = largest
        self._buffers: dict[int, Buffer] = {}  # By identity, as layers share much that they read.
        self._records: dict[int, tuple[Callable[..., Any], dict[str, Any], dict[str, int]]] = {}
        """Innermost first: how to build each, from what, and which of those parts are resized."""
        for launch in largest:
            self._note(launch)

    def launches(self, tokens: int, aligned_with: int) -> list[Launch]:
        """Give every buffer the capacity that it has in a step of so many tokens. A launch is left
        out if it would have no rows even in a step of `aligned_with` tokens."""
        made: dict[int, Any] = {key: one.resized(tokens) for key, one in self._buffers.items()}
        for key, (build, parts, resized_parts) in self._records.items():
            own = parts.copy()
            for name, part_key in resized_parts.items():
                own[name] = made[part_key]
            made[key] = build(**own)
        return [
            made.get(id(launch), launch)
            for launch in self._largest
            if launch.live_buffer.resized(aligned_with).rows
        ]

    def _note(self, value: Any) -> bool:
        """Return whether it differs from size to size."""
        if type(value) is Buffer:
            if value.live and value.live.capacity:
                self._buffers[id(value)] = value
            return id(value) in self._buffers
        parts = parts_of(value)
        if resized_parts := {name: id(part) for name, part in parts.items() if self._note(part)}:
            self._records[id(value)] = builder_of(value), parts, resized_parts
        return bool(resized_parts)
