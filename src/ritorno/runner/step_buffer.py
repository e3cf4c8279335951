"""A step's inputs as one block of integers, so that a single copy moves them to the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ritorno.backends.buffers import Buffer, DType, LiveRows
from ritorno.backends.interface import Backend, HostArray
from ritorno.core.step import NO_SLOT


class Padding(Enum):
    """What fills a section past its live entries."""

    ZERO = 0
    NO_SLOT = NO_SLOT
    REPEAT_LAST = None
    """For cumulative offsets: the tail is then a run of empty sequences."""


@dataclass(frozen=True)
class Section:
    capacity: int
    padding: Padding = Padding.ZERO
    width: int = 1
    """The words in each entry."""


class StepBuffer:
    """The first word of each section is its live count."""

    def __init__(self, backend: Backend, sections: Mapping[str, Section]) -> None:
        self._backend = backend
        self._sections = sections
        self._starts: dict[str, int] = {}
        words = 0
        for name, section in sections.items():
            self._starts[name] = words + 1
            words += 1 + section.capacity * section.width
        self._host = np.zeros(words, np.int32)
        self._device = backend.allocate(words, 1, DType.INT32)

    def view(self, name: str, capacity: int) -> Buffer:
        """The first `capacity` entries of a section, which know their live count."""
        section = self._sections[name]
        if capacity > section.capacity:
            raise ValueError(f"the section {name} has no room for {capacity} entries")
        start = self._starts[name]
        count = self._device.slice(start - 1, start)
        words = self._device.slice(start, start + capacity * section.width)
        return words.joined(section.width, LiveRows(count))

    def upload(self, contents: Mapping[str, Sequence[int] | HostArray]) -> None:
        host = self._host
        for name, section in self._sections.items():
            values, start = contents[name], self._starts[name]
            live, words = len(values), section.capacity * section.width
            if live > words:
                raise ValueError(f"{live} words do not fit the section {name}")
            fill = section.padding.value
            host[start - 1] = live // section.width
            host[start : start + live] = values
            host[start + live : start + words] = values[-1] if fill is None else fill
        self._backend.write(self._device, host)
