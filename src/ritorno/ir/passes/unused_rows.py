"""Moves a step's last gather up, so that rows whose logits nobody wants are dropped early.

Once the last attention or recurrent layer has seen a prompt's tokens, only those that are sampled
from need go on. That spares the others the last output projection and the last MLP, and all the
layers that only read an earlier layer's KV cache.
"""

from collections.abc import Sequence
from dataclasses import replace

from ritorno.ir.buffers import Buffer, DType, Storage, unplaced
from ritorno.ir.launch import Launch
from ritorno.ir.nested_buffers import map_buffers
from ritorno.ir.ops.gather import Gather
from ritorno.ir.ops.paged_attention import PagedAttention


def skip_unused_rows(launches: Sequence[Launch]) -> list[Launch]:
    at = max((at for at, op in enumerate(launches) if isinstance(op, Gather)), default=None)
    if at is None:
        return list(launches)
    before, gather, after = launches[:at], launches[at], launches[at + 1 :]
    assert isinstance(gather, Gather)
    narrowed = _needed_only_by(gather, before, after)
    return [*_on_gathered_rows(before, narrowed, gather), *after] if narrowed else list(launches)


def _needed_only_by(
    gather: Gather, before: Sequence[Launch], after: Sequence[Launch]
) -> set[Launch]:
    """Find the row-wise launches whose outputs matter only at the rows that are gathered."""
    outputs = {launch.out.storage: launch.out for launch in before}
    is_whole = outputs.get(gather.source.storage) is gather.source
    if not is_whole or gather.otherwise or gather.indices.storage in outputs:
        return set()
    needed_whole = {buffer.storage for launch in after for buffer in launch.inputs()}
    wanted, narrowed = {gather.source.storage: gather.source}, set()
    for launch in reversed(before):
        storage, inputs = launch.out.storage, launch.inputs()
        rows = _row_inputs(launch)
        if (
            rows
            and storage in wanted
            and storage not in needed_whole
            and launch.out.live is gather.source.live
            # Angles have the same rows, but count them with the positions.
            and all(one.live is launch.out.live or one.dtype is DType.FLOAT32 for one in rows)
        ):
            narrowed.add(launch)
            del wanted[storage]
            wanted |= {buffer.storage: buffer for buffer in rows}
        else:
            needed_whole.update(buffer.storage for buffer in inputs)
    can_gather = all(
        buffer.dtype in (gather.out.dtype, DType.FLOAT32) for buffer in wanted.values()
    )
    return narrowed if can_gather else set()


def _row_inputs(launch: Launch) -> list[Buffer]:
    """List the inputs of which each output row needs only its own row, if it needs no others."""
    if isinstance(launch, PagedAttention):
        seen = launch.visible
        is_by_position = not (seen.later_keys or seen.selected or seen.pooled)
        return [launch.queries] if launch.sequences.of_outputs and is_by_position else []
    return [buffer for buffer in launch.inputs() if buffer.live] if launch.is_row_wise else []


def _on_gathered_rows(
    launches: Sequence[Launch], narrowed: set[Launch], gather: Gather
) -> list[Launch]:
    """Run the `narrowed` launches on gathered copies of the inputs that other launches make."""
    rows, live = gather.indices.rows, gather.indices.live
    storages = {op.out.storage: Storage(rows * op.out.row_bytes) for op in narrowed}
    storages[gather.source.storage] = gather.out.storage
    copies: dict[Buffer, Buffer] = {}
    rewritten: list[Launch] = []

    def gathered(buffer: Buffer) -> Buffer:
        if not buffer.live:
            return buffer
        columns, dtype = buffer.columns, buffer.dtype
        if storage := storages.get(buffer.storage):
            offset, gap = buffer.offset_bytes, buffer.gap_columns
            return Buffer(storage, rows, columns, dtype, live, offset, gap)
        if buffer not in copies:
            copies[buffer] = unplaced(rows, columns, dtype, live)
            rewritten.append(Gather(copies[buffer], buffer, gather.indices))
        return copies[buffer]

    for launch in launches:
        changed = launch
        if launch in narrowed and isinstance(launch, PagedAttention):
            assert launch.sequences.of_outputs
            out, queries = gathered(launch.out), gathered(launch.queries)
            changed = replace(
                launch, sequences=launch.sequences.of_outputs, out=out, queries=queries
            )
        elif launch in narrowed:
            changed = map_buffers(launch, gathered)
        rewritten.append(changed)
    return rewritten
