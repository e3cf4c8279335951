"""Bugs of the kinds that graphs are prone to, planted in the graphs of size 8."""

import dataclasses

import numpy as np

from ritorno.graphs import arena
from ritorno.ir.buffers import DType, Recurrence
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.rope_and_cache import RopeAndCache
from ritorno.ir.ops.segment_attention import SegmentAttention
from ritorno.ir.ops.selective_scan import SelectiveScan
from ritorno.runner.components.kv_caches import KvCaches
from ritorno.runner.step_buffer import Section
from tests.support.device import Device


def _constant(backend, like, value):
    buffer = backend.allocate(like.rows, 1, DType.INT32)
    backend.write(buffer, np.full(like.rows, value))
    return buffer


def _rewrite_at_capture(monkeypatch, kind, rewrite, rows=8, backend_type=None):
    """Capture `rewrite(backend, launch)` in place of the last launch of a kind."""
    backend_type = backend_type or type(Device().backend)
    capture, kept = backend_type.capture, []

    def faulty_capture(backend, launches, scratch):
        launches = list(launches)
        matching = [
            at for at, op in enumerate(launches) if type(op) is kind and op.out.rows == rows
        ]
        for at in matching[-1:]:
            launches[at] = rewrite(backend, launches[at])
            kept.append(launches[at])
        return capture(backend, launches, scratch)

    monkeypatch.setattr(backend_type, "capture", faulty_capture)


def freeze_a_length(monkeypatch, backend_type=None):
    """Attention keeps the context length that it was captured with."""

    def rewrite(backend, launch):
        lengths = _constant(backend, launch.sequences.context_lengths, 8)
        sequences = dataclasses.replace(launch.sequences, context_lengths=lengths)
        return dataclasses.replace(launch, sequences=sequences)

    _rewrite_at_capture(monkeypatch, PagedAttention, rewrite, backend_type=backend_type)


def let_padding_write(monkeypatch):
    """The cache write ignores the live count, and padding rows name slot 0."""

    def rewrite(backend, launch):
        all_rows = _constant(backend, launch.out.live.total, 8)
        return dataclasses.replace(launch, out=launch.out.counted_by(all_rows))

    _rewrite_at_capture(monkeypatch, RopeAndCache, rewrite)
    sections = KvCaches.sections
    monkeypatch.setattr(
        KvCaches,
        "sections",
        lambda self: {name: Section(capacity=one.capacity) for name, one in sections(self).items()},
    )


def misplace_a_state(monkeypatch):
    """The scan keeps the slots that it was captured with."""

    def rewrite(backend, launch):
        moves = backend.allocate(8, 6, DType.INT32)
        backend.write(moves, np.tile([-1, launch.state.rows - 2, -1, 0, 0, 0], 8))
        moves = moves.counted_by(launch.recurrence.moves.live.total)
        return dataclasses.replace(
            launch, recurrence=Recurrence(moves, launch.recurrence.query_offsets)
        )

    _rewrite_at_capture(monkeypatch, SelectiveScan, rewrite)


def freeze_the_windows(monkeypatch):
    """The encoder's last layer keeps the one window that it was captured with."""

    def rewrite(backend, launch):
        offsets = _constant(backend, launch.offsets, 32)
        backend.write(offsets, np.zeros(1))
        return dataclasses.replace(launch, offsets=offsets.counted_by(launch.offsets.live.total))

    _rewrite_at_capture(monkeypatch, SegmentAttention, rewrite, rows=32)


def overlap_two_buffers(monkeypatch):
    """The first norm's output lands on the embeddings, which the residual still needs."""
    plan_slots = arena.plan_slots

    def faulty_plan(launches):
        slots = plan_slots(launches)
        embedded, normed = list(slots)[2:4]
        slots[normed] = dataclasses.replace(slots[normed], offset=slots[embedded].offset)
        return slots

    monkeypatch.setattr(arena, "plan_slots", faulty_plan)
