"""The shapes that a device of static shapes compiles a graph for, beside its number of tokens."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ritorno.ir.reference import Extent

_ANY = 2**31
_LEAST_CONTEXT = 128
_SEQUENCES = 1, 4, _ANY


@dataclass(frozen=True)
class Buckets:
    max_context: int
    decode_tokens: int
    """The most tokens that a sequence has in a decode step."""
    prefill_limit: int
    """A step with longer queries has graphs only up to this context."""

    def all(self) -> list[Extent]:
        """List them so that the first that holds a step is the one with least padding."""
        decode = [(_ANY, query, self.max_context) for query in sorted({1, self.decode_tokens})]
        prefill = [(count, _ANY, min(self.prefill_limit, self.max_context)) for count in _SEQUENCES]
        return [
            Extent(sequences, query, context, is_plain)
            for sequences, query, longest in (*decode, *prefill)
            for context in _contexts(longest)
            for is_plain in (True, False)
        ]


def holds(bucket: Extent, step: Extent) -> bool:
    fits = all(bound >= needed for bound, needed in zip(bucket[:3], step[:3], strict=True))
    return fits and bucket.samples_plainly == step.samples_plainly


def _contexts(longest: int) -> list[int]:
    powers = (_LEAST_CONTEXT << shift for shift in range(longest.bit_length()))
    return [*(context for context in powers if context < longest), longest]


@runtime_checkable
class StaticShapes(Protocol):
    """A back end that must be told on the host what a step's kernels would read on the device."""

    def set_buckets(self, buckets: Buckets) -> None:
        """Graphs that are captured from now on get a program for each."""

    def set_extent(self, extent: Extent) -> None:
        """Describe the step that runs next."""
