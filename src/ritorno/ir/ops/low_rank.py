"""The product of each row with its own LoRA adapter."""

from dataclasses import dataclass

from ritorno.ir.adapter_layout import BLOCK, PART_WORDS, RANK_MULTIPLE
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(frozen=True)
class AdapterSlots:
    """Of one linear layer, with a row for each slot. ir/adapter_layout.py gives the layout."""

    weights: Buffer
    parts: Buffer
    max_rank: int
    widest_part: int


@dataclass(eq=False)
class LowRank(RowWise):
    slots: Buffer
    adapters: AdapterSlots
    bias: Buffer | None

    def reference(self, frame: Frame) -> Tensor:
        weights, inputs = frame.floats(self.adapters.weights), self.source.columns
        parts = frame(self.adapters.parts).long().unflatten(1, (-1, PART_WORDS))
        firsts, _, ranks, offsets = (part[..., None, None] for part in parts.unbind(2))
        rank, width = frame.range(self.adapters.max_rank)[:, None], inputs + -inputs % BLOCK

        def unpacked(cells: Tensor, exists: Tensor) -> Tensor:
            """Return [slot, part, rank, input or output]."""
            cells = cells * exists
            return weights.gather(1, cells.flatten(1)).view(cells.shape) * exists

        column = frame.range(inputs)
        cells = rank // RANK_MULTIPLE * RANK_MULTIPLE * width + rank % RANK_MULTIPLE * BLOCK
        cells = cells + column // BLOCK * RANK_MULTIPLE * BLOCK + column % BLOCK
        a = unpacked(offsets + cells, rank < ranks)
        column = frame.range(self.out.columns) - firsts
        is_own = (column >= 0) & (column < parts[..., 1, None, None]) & (rank < ranks)
        cells = ranks * width + (column // BLOCK * ranks + rank) * BLOCK + column % BLOCK
        b = unpacked(offsets + cells, is_own)
        is_chosen = frame(self.slots) == frame.range(len(weights))
        shrunk = torch.einsum("ti,spri->tspr", frame.floats(self.source), a)
        sums = torch.einsum("tspr,spro->to", torch.where(is_chosen[..., None, None], shrunk, 0), b)
        return sums + frame.floats(self.bias) if self.bias else sums


def low_rank(
    ops: Trace, source: Buffer, adapters: AdapterSlots, outputs: int, bias: Buffer | None
) -> Buffer:
    """Compute bias + B A source, where each row has the A and B of its adapter slot."""
    assert ops.adapter_slots
    expect(ops.adapter_slots, source.rows, 1, DType.FLOAT32)
    out = ops.like(source, outputs)
    return ops.emit(LowRank(out, source, ops.adapter_slots, adapters, bias))
