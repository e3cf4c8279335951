"""A step's chunks as arrays, so that no component loops over requests or tokens in Python."""

from collections.abc import Sequence

import numpy as np

from ritorno.core.step import Chunk
from ritorno.ir.host_arrays import HostArray


class StepLayout:
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        wanted = [chunk.logit_positions for chunk in chunks]
        columns = (
            [chunk.row for chunk in chunks],
            [chunk.start for chunk in chunks],
            [chunk.end for chunk in chunks],
            [positions.start for positions in wanted],
            [*map(len, wanted)],
        )
        self.rows, starts, self.ends, first_logits, logit_counts = np.array(columns, np.int32)
        token_counts = self.ends - starts
        self.query_offsets, self.positions = _runs(starts, token_counts)
        self.token_rows = self.rows.repeat(token_counts)
        """For each token, its request's row of the tables."""
        self.output_offsets, self.output_positions = _runs(first_logits, logit_counts)
        self.output_ends = np.minimum(first_logits + logit_counts, self.ends)
        shifts = self.query_offsets[:-1] - starts
        self.output_tokens = self.output_positions + shifts.repeat(logit_counts)
        """The numbers, within the step, of the tokens whose logits are wanted."""
        self.output_rows = self.token_rows[self.output_tokens]


def _runs(starts: HostArray, counts: HostArray) -> tuple[HostArray, HostArray]:
    """Join runs of consecutive numbers. Return where each begins and the last ends, and them."""
    offsets = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=offsets[1:])
    return offsets, np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
