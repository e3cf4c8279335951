"""A head turns the final hidden states of a step's output rows into its results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ritorno.core.step import NO_SLOT, Chunk
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops import Ops
from ritorno.ir.sampling import RESULT_WORDS
from ritorno.layers.draft_heads import BlockDrafter
from ritorno.layers.language_model import LanguageModel, Model
from ritorno.runner.components.component import BuiltModel, Component, Contents, Shared, Views
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout


class Head(Component):
    """It writes a row of `results` for each output row."""

    results: Buffer

    def live_results(self, chunks: Sequence[Chunk]) -> Buffer:
        return self.results.slice(0, sum([len(chunk.logit_positions) for chunk in chunks]))


def sampled_indices(model: Model, layout: StepLayout) -> HostArray:
    """Return the place in its sequence of the token that each output row gives."""
    return layout.output_positions + (not isinstance(model, BlockDrafter) or model.predicts_next)


class SamplingHead(Head):
    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        limits, (least, most) = shared.limits, shared.backend.logit_group_rows
        self._group_rows = min(limits.sampled_rows + -limits.sampled_rows % least, most)
        rows = limits.logit_rows(limits.max_num_batched_tokens)
        self.results = shared.backend.allocate(rows, RESULT_WORDS, DType.INT32)
        self._mask_rows: dict[int, range] = {}
        self.kept_logits: Buffer | None = None
        """A row for each result, which is written only for requests that list many tokens."""
        if limits.keeps_logits and not built.is_drafter:
            dtype = shared.backend.activation_dtype
            self.kept_logits = shared.backend.allocate(rows, built.model.vocab_size, dtype)

    def load_masks(self, masks: Mapping[int, Sequence[bytes]]) -> None:
        """For the next step alone: by row, the masks of its last logit positions."""
        joined: list[bytes] = []
        self._mask_rows.clear()  # An interrupted step may have left its own.
        for row, own in masks.items():
            self._mask_rows[row] = range(len(joined), len(joined) + len(own))
            joined += own
        if joined:
            words = np.frombuffer(b"".join(joined), np.int32)
            self._shared.backend.write(self._shared.tables.masks, words)

    def sections(self) -> Mapping[str, Section]:
        capacity = self._shared.limits.logit_rows
        kept = (
            {"kept_rows": Section(Padding.NO_SLOT, capacity=capacity)} if self.kept_logits else {}
        )
        return kept | {
            "logit_rows": Section(capacity=capacity),
            "logit_indices": Section(capacity=capacity),
            "mask_rows": Section(Padding.NO_SLOT, capacity=capacity),
        }

    def contents(self, layout: StepLayout) -> Contents:
        mask_rows = np.full(len(layout.output_rows), NO_SLOT)
        if self._mask_rows:
            ends = dict(zip(layout.rows.tolist(), layout.output_offsets[1:].tolist(), strict=True))
            for row, masked in self._mask_rows.items():
                mask_rows[ends[row] - len(masked) : ends[row]] = masked
            self._mask_rows.clear()
        kept = {}
        if self.kept_logits:
            is_kept = np.isin(layout.output_rows, [*self._shared.tables.rows_with_long_lists])
            kept["kept_rows"] = np.where(is_kept, np.arange(len(is_kept)), NO_SLOT)
        return kept | {
            "logit_rows": layout.output_rows,
            "logit_indices": sampled_indices(self._built.model, layout),
            "mask_rows": mask_rows,
        }

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        tables, results = self._shared.tables, self.results.joined(1, outputs.live)
        model = self._built.model
        assert isinstance(model, LanguageModel)
        for start in range(0, outputs.rows, self._group_rows):
            group = start, min(start + self._group_rows, outputs.rows)
            if slots := views.get("output_adapter_slots"):
                ops.adapter_slots = replace(slots.slice(*group), dtype=DType.FLOAT32)
            logits = model.logits(ops, outputs.slice(*group))
            if self.kept_logits:
                ops.scatter(logits, views["kept_rows"].slice(*group), self.kept_logits)
            ops.sample(
                logits,
                views["logit_rows"].slice(*group),
                views["logit_indices"].slice(*group),
                tables.settings,
                tables.history,
                results.slice(*group),
                tables.masks,
                views["mask_rows"].slice(*group),
                self._shared.can_stop_early(self._built),
                "raw_logprobs" if self._built.is_drafter else self._shared.limits.logprobs_mode,
                model.first_timestamp,
            )

    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        history = self._shared.tables.history
        return [State("token history row", history, [chunk.row for chunk in chunks])]
