"""Finds the rows of an n-gram table that a token's last few tokens hash to."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(frozen=True)
class NgramHashing:
    constants: Buffer
    """In 64 bits: a multiplier for each place, then each head's first row and number of rows."""
    longest: int
    heads_per_length: int
    separator: int


@dataclass(eq=False)
class HashNgrams(Launch):
    history: Buffer
    rows: Buffer
    positions: Buffer
    hashing: NgramHashing

    def reference(self, frame: Frame) -> Tensor:
        hashing, history = self.hashing, frame(self.history)
        constants = frame(hashing.constants).view(torch.int64)[0]
        heads = constants[hashing.longest :].view(-1, hashing.heads_per_length, 2)
        rows = frame.indices(self.rows, self.history.rows)
        positions = frame.indices(self.positions, self.history.columns)
        hashes, goes_on, found = history[rows, positions].long() * constants[0], positions >= 0, []
        for back in range(1, hashing.longest):
            tokens = history[rows, (positions - back).clamp(min=0)].long()
            tokens = torch.where(goes_on & (positions >= back), tokens, hashing.separator)
            goes_on = goes_on & (tokens != hashing.separator)
            hashes = hashes ^ tokens * constants[back]
            firsts, counts = heads[back - 1].unbind(1)
            # A hash is unsigned, and torch has a remainder only for signed integers.
            halves = (hashes >> 1 & 2**63 - 1)[:, None]
            found.append(firsts + (halves % counts * 2 + (hashes & 1)[:, None]) % counts)
        return torch.cat(found, 1)


def hash_ngrams(
    ops: Trace, history: Buffer, rows: Buffer, positions: Buffer, hashing: NgramHashing
) -> Buffer:
    """For each head, find the row of a table that the n-gram ending at history[rows[i],
    positions[i]] hashes to. The heads of 2-grams come first. An n-gram stops at a separator or
    at the start, and is filled up with the separator."""
    heads = (hashing.longest - 1) * hashing.heads_per_length
    expect(hashing.constants, 1, 2 * (hashing.longest + 2 * heads), DType.INT32)
    expect(positions, rows.rows, 1, DType.INT32)
    out = ops.temporary(rows, heads, DType.INT32)
    return ops.emit(HashNgrams(out, history, rows, positions, hashing))
