"""What media items change in the language model's inputs: embeddings, and perhaps positions."""

from collections.abc import Mapping, Sequence

import numpy as np

from ritorno.core.messages import MediaItem
from ritorno.core.step import NO_SLOT, Chunk
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.components.component import Component, Contents, Rows, Views
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout


class MediaEmbeddings(Component):
    """The media cache is the encoder's, which counts its memory."""

    def sections(self) -> Mapping[str, Section]:
        return {"media_rows": Section(Padding.NO_SLOT)}

    def contents(self, layout: StepLayout) -> Contents:
        rows = np.full(len(layout.positions), NO_SLOT)
        for number, chunk in enumerate(layout.chunks):
            if chunk.media_rows:
                rows[slice(*layout.query_offsets[number : number + 2])] = chunk.media_rows
        return {"media_rows": rows}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        step.media = self._cache, views["media_rows"]

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        return [
            (self._cache, sorted({row for one in chunks for row in one.media_rows} - {NO_SLOT}))
        ]

    @property
    def _cache(self) -> Buffer:
        assert self._shared.media_cache
        return self._shared.media_cache


class LaterImageTokens(Component):
    """The scheduler never ends a chunk inside an image whose tokens see each other."""

    def sections(self) -> Mapping[str, Section]:
        return {"later_image_tokens": Section()}

    def contents(self, layout: StepLayout) -> Contents:
        later = np.zeros_like(layout.positions)
        for number, chunk in enumerate(layout.chunks):
            for item in self._shared.tables.requests[chunk.row].media if chunk.media_rows else ():
                if chunk.start < item.end <= chunk.end and not item.is_audio:
                    end = layout.query_offsets[number] + item.end - chunk.start
                    count = item.end - max(item.start, chunk.start)
                    later[end - count : end] = np.arange(count)[::-1]
        return {"later_image_tokens": later}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        step.later_image_tokens = views["later_image_tokens"]


class GridPositions(Component):
    def sections(self) -> Mapping[str, Section]:
        return {"grid_positions": Section(width=self._built.model.position_axes)}

    def contents(self, layout: StepLayout) -> Contents:
        positions, requests = layout.positions.repeat(3), self._shared.tables.requests
        for number, chunk in enumerate(layout.chunks):
            if images := requests[chunk.row].media:
                own = slice(*3 * layout.query_offsets[number : number + 2])
                positions[own] = grid_positions(images, chunk.span)
        return {"grid_positions": positions}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        step.grid_positions = views["grid_positions"]


def grid_positions(images: Sequence[MediaItem], span: range) -> list[int]:
    """List M-RoPE's time, row and column of each token. Text goes on, on all three axes, after the
    furthest position that an image or a video has on any."""
    positions: list[int] = []
    at, saved, origin = span.start, 0, 0
    for item in images:
        for text in range(at, min(item.start, span.stop)):
            positions += [text - saved] * 3
        if item.later_time is None:
            origin = item.start - saved
        time = item.later_time or 0
        for token in range(max(at, item.start), min(item.end, span.stop)):
            row, column = divmod(token - item.start, item.columns)
            positions += origin + time, origin + row, origin + column
        at, saved = max(at, item.end), item.end - origin - max(item.rows, item.columns, time + 1)
    for text in range(at, span.stop):
        positions += [text - saved] * 3
    return positions
