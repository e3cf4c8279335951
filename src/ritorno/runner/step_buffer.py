"""A step's inputs as one block of integers, so that a single copy moves them to the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ritorno.core.step import NO_SLOT
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType, LiveRows
from ritorno.ir.host_arrays import HostArray

_ALIGNMENT_WORDS = 4


class Padding(Enum):
    """What fills a section past its live entries."""

    ZERO = 0
    NO_SLOT = NO_SLOT
    REPEAT_LAST = None
    """For cumulative offsets: the tail is then a run of empty sequences."""


@dataclass(frozen=True)
class Section:
    padding: Padding = Padding.ZERO
    width: int = 1
    """The words in each entry."""
    capacity: Callable[[int], int] = int
    """The most entries in a step of so many tokens. By default, one for each."""


class StepBuffer:
    """The word before each section is its live count. Sections start at multiples of 16 bytes,
    since Triton compiles a kernel again for an address that is aligned differently."""

    def __init__(self, backend: Backend, sections: Mapping[str, Section], max_tokens: int) -> None:
        self._backend = backend
        self._places: list[tuple[str, Section, int, int]] = []
        end = 0
        for name, section in sections.items():
            words = section.capacity(max_tokens) * section.width
            start = end + _ALIGNMENT_WORDS - end % _ALIGNMENT_WORDS
            self._places.append((name, section, start, words))
            end = start + words
        self._host = np.zeros(end, np.int32)
        self._device = device = backend.allocate(end, 1, DType.INT32)
        self.views = {
            name: device.slice(start, start + words).joined(
                section.width, LiveRows(device.slice(start - 1, start), 0, section.capacity)
            )
            for name, section, start, words in self._places
        }
        """Each section as the largest step sees it."""

    def upload(self, contents: Mapping[str, Sequence[int] | HostArray]) -> None:
        host = self._host
        for name, section, start, words in self._places:
            values = contents[name]
            live = len(values)
            if live > words:
                raise ValueError(f"{live} words do not fit the section {name}")
            fill = section.padding.value
            host[start - 1] = live // section.width
            host[start : start + live] = values
            host[start + live : start + words] = values[-1] if fill is None else fill
        self._backend.write(self._device, host)
