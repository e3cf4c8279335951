"""The sections of the step buffer, and how a step's chunks fill them."""

from collections.abc import Mapping, Sequence

from ritorno.backends.buffers import MOVE_WORDS
from ritorno.core.config import Limits
from ritorno.core.messages import EngineRequest, ImageItem
from ritorno.core.step import NO_SLOT, Chunk
from ritorno.graphs.dispatch import StepShape
from ritorno.graphs.plan import Kind
from ritorno.runner.step_buffer import Padding, Section

_PER_TOKEN = ("token_rows", "positions", "output_rows", "logit_rows", "logit_indices")


def sections(limits: Limits) -> dict[str, Section]:
    tokens, sequences = limits.max_num_batched_tokens, limits.max_num_seqs
    return {
        **dict.fromkeys(_PER_TOKEN, Section(tokens)),
        "slots": Section(tokens, Padding.NO_SLOT),
        "mask_rows": Section(tokens, Padding.NO_SLOT),
        "table_rows": Section(sequences),
        "context_lengths": Section(sequences),
        "query_offsets": Section(sequences + 1, Padding.REPEAT_LAST),
        "state_moves": Section(sequences, Padding.NO_SLOT, MOVE_WORDS),
    }


def contents(chunks: Sequence[Chunk], block_size: int) -> dict[str, list[int]]:
    """A chunk with no blocks gets no slots, so it caches nothing."""
    token_rows: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    output_rows: list[int] = []
    logit_rows: list[int] = []
    logit_indices: list[int] = []
    mask_rows: list[int] = []
    query_offsets = [0]
    for chunk in chunks:
        row, blocks, span = chunk.row, chunk.blocks, range(chunk.start, chunk.end)
        for position in chunk.logit_positions:
            output_rows.append(len(positions) + position - chunk.start)
            logit_rows.append(row)
            logit_indices.append(position + 1)
        mask_rows += [NO_SLOT] * (len(chunk.logit_positions) - len(chunk.mask_rows))
        mask_rows += chunk.mask_rows
        token_rows += [row] * len(span)
        positions += span
        slots += _slots(blocks, span, block_size)
        query_offsets.append(len(positions))
    return {
        "token_rows": token_rows,
        "positions": positions,
        "slots": slots,
        "output_rows": output_rows,
        "logit_rows": logit_rows,
        "mask_rows": mask_rows,
        "logit_indices": logit_indices,
        "table_rows": [chunk.row for chunk in chunks],
        "context_lengths": [chunk.end for chunk in chunks],
        "query_offsets": query_offsets,
        "state_moves": [word for chunk in chunks for word in chunk.state],
    }


def mtp_sections(limits: Limits) -> dict[str, Section]:
    tokens = limits.max_num_batched_tokens
    return {"previous_slots": Section(tokens), "output_slots": Section(tokens, Padding.NO_SLOT)}


def mtp_contents(chunks: Sequence[Chunk], block_size: int) -> dict[str, list[int]]:
    """Where an MTP head finds the hidden state before each token, and leaves its own guesses."""
    previous: list[int] = []
    outputs: list[int] = []
    for chunk in chunks:
        before = _slots(chunk.blocks, range(chunk.start - 1, chunk.end - 1), block_size)
        previous += before if chunk.blocks else [0] * len(before)
        outputs += _slots(chunk.blocks, chunk.logit_positions, block_size)
    return {"previous_slots": previous, "output_slots": outputs}


def image_sections(limits: Limits, position_axes: int) -> dict[str, Section]:
    tokens = limits.max_num_batched_tokens
    return {
        "image_rows": Section(tokens, Padding.NO_SLOT),
        "axis_positions": Section(tokens, width=position_axes),
    }


def image_contents(
    chunks: Sequence[Chunk], requests: Mapping[int, EngineRequest], position_axes: int
) -> dict[str, list[int]]:
    rows: list[int] = []
    positions: list[int] = []
    for chunk in chunks:
        span = range(chunk.start, chunk.end)
        rows += chunk.image_rows or [NO_SLOT] * len(span)
        positions += (
            span if position_axes == 1 else grid_positions(requests[chunk.row].images, span)
        )
    return {"image_rows": rows, "axis_positions": positions}


def grid_positions(images: Sequence[ImageItem], span: range) -> list[int]:
    """M-RoPE's time, row and column of each token. An image takes as many positions as its longer
    side has tokens, and text goes on from there on all three axes."""
    positions: list[int] = []
    at, saved = span.start, 0
    for item in images:
        for text in range(at, min(item.start, span.stop)):
            positions += [text - saved] * 3
        origin = item.start - saved
        for token in range(max(at, item.start), min(item.end, span.stop)):
            row, column = divmod(token - item.start, item.columns)
            positions += origin, origin + row, origin + column
        at, saved = max(at, item.end), saved + item.tokens - max(item.rows, item.columns)
    for text in range(at, span.stop):
        positions += [text - saved] * 3
    return positions


def _slots(blocks: Sequence[int], span: range, block_size: int) -> list[int]:
    if not blocks:
        return [NO_SLOT] * len(span)
    return [blocks[at // block_size] * block_size + at % block_size for at in span]


def shape_of(chunks: Sequence[Chunk], limits: Limits) -> StepShape:
    tokens = sum(chunk.end - chunk.start for chunk in chunks)
    prefill_blocks = [limits.blocks_for(chunk.start) for chunk in chunks if chunk.is_prefill]
    if not prefill_blocks:
        return StepShape(Kind.DECODE, tokens)
    return StepShape(Kind.MIXED, tokens, sum(prefill_blocks) * limits.block_size)
