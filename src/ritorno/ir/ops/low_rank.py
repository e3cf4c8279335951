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
    inputs: int
    experts: int = 1
    """Each has the same number of parts, which are all equally wide."""


def _offsets_in_a(rank: Tensor, column: Tensor, width: int) -> Tensor:
    cells = rank // RANK_MULTIPLE * RANK_MULTIPLE * width + rank % RANK_MULTIPLE * BLOCK
    return cells + column // BLOCK * RANK_MULTIPLE * BLOCK + column % BLOCK


def _offsets_in_b(rank: Tensor, column: Tensor, width: int, ranks: Tensor) -> Tensor:
    return ranks * width + (column // BLOCK * ranks + rank) * BLOCK + column % BLOCK


def _padded(inputs: int) -> int:
    return inputs + -inputs % BLOCK


@dataclass(eq=False)
class LowRank(RowWise):
    slots: Buffer
    adapters: AdapterSlots
    bias: Buffer | None

    def reference(self, frame: Frame) -> Tensor:
        weights, inputs = frame.floats(self.adapters.weights), self.source.columns
        parts = frame(self.adapters.parts).long().unflatten(1, (-1, PART_WORDS))
        firsts, _, ranks, offsets = (part[..., None, None] for part in parts.unbind(2))
        rank, width = frame.range(self.adapters.max_rank)[:, None], _padded(inputs)

        def unpacked(cells: Tensor, exists: Tensor) -> Tensor:
            """Return [slot, part, rank, input or output]."""
            cells = cells * exists
            return weights.gather(1, cells.flatten(1)).view(cells.shape) * exists

        a = unpacked(offsets + _offsets_in_a(rank, frame.range(inputs), width), rank < ranks)
        column = frame.range(self.out.columns) - firsts
        is_own = (column >= 0) & (column < parts[..., 1, None, None]) & (rank < ranks)
        b = unpacked(offsets + _offsets_in_b(rank, column, width, ranks), is_own)
        is_chosen = frame(self.slots) == frame.range(len(weights))
        shrunk = torch.einsum("ti,spri->tspr", frame.floats(self.source), a)
        sums = torch.einsum("tspr,spro->to", torch.where(is_chosen[..., None, None], shrunk, 0), b)
        return sums + frame.floats(self.bias) if self.bias else sums


@dataclass(eq=False)
class AddLowRank(RowWise):
    """Adds the adapters' share to `source`, which is the base's. With a `routing`, that is the
    outputs of a row's experts, and without one it is the embedding of the token in `given`."""

    given: Buffer
    slots: Buffer
    adapters: AdapterSlots
    routing: Buffer | None

    def reference(self, frame: Frame) -> Tensor:
        adapters, rows = self.adapters, self.out.rows
        slots = frame(self.slots).long().clamp(0, adapters.parts.rows - 1)
        parts = (
            frame(adapters.parts).long().view(adapters.parts.rows, adapters.experts, -1, PART_WORDS)
        )
        rank, width = frame.range(adapters.max_rank)[:, None], _padded(adapters.inputs)
        if self.routing:
            experts = frame(self.routing)[:, : self.routing.columns // 2].long()
            parts = parts[slots, experts.clamp(0, adapters.experts - 1)]
            column = frame.range(adapters.inputs)
            inputs = frame.floats(self.given).view(rows, -1, 1, 1, adapters.inputs)
        else:
            parts = parts[slots, 0]
            column = frame(self.given).long().clamp(0, adapters.inputs - 1).view(rows, 1, 1, 1, 1)
            inputs = torch.ones_like(column)
        ranks, offsets = parts[..., 2, None, None], parts[..., 3, None, None]

        def unpacked(cells: Tensor) -> Tensor:
            """Return [row, expert of the row, part, rank, input or output]."""
            cells = (offsets + cells) * (rank < ranks)
            return frame(adapters.weights)[slots[..., None, None, None], cells] * (rank < ranks)

        shrunk = (unpacked(_offsets_in_a(rank, column, width)).float() * inputs).sum(4, True)
        b = unpacked(_offsets_in_b(rank, frame.range(adapters.widest_part), width, ranks))
        return frame.floats(self.source) + (shrunk * b).sum(3).flatten(1)


def low_rank(
    ops: Trace, source: Buffer, adapters: AdapterSlots, outputs: int, bias: Buffer | None
) -> Buffer:
    """Compute bias + B A source, where each row has the A and B of its adapter slot."""
    assert ops.adapter_slots
    expect(ops.adapter_slots, source.rows, 1, DType.FLOAT32)
    out = ops.like(source, outputs)
    return ops.emit(LowRank(out, source, ops.adapter_slots, adapters, bias))


def add_low_rank(
    ops: Trace, base: Buffer, inputs: Buffer, adapters: AdapterSlots, routing: Buffer | None = None
) -> Buffer:
    """`inputs` are those of the experts that `routing` names, or else they are tokens."""
    assert ops.adapter_slots
    expect(ops.adapter_slots, base.rows, 1, DType.FLOAT32)
    return ops.emit(AddLowRank(ops.like(base), base, inputs, ops.adapter_slots, adapters, routing))
