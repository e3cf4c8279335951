"""What a block drafter needs: its context, its mask tokens, and perhaps a head that samples a
block from left to right."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ritorno.core.step import Chunk
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops import Ops
from ritorno.ir.ops.lookup import Lookup
from ritorno.ir.sampling import RESULT_WORDS
from ritorno.layers.draft_heads import BlockDrafter
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.components.component import BuiltModel, Component, Contents, Shared, Views
from ritorno.runner.components.heads import Head, sampled_indices
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout

_CHAIN_SECTIONS = "outputs", "rows", "indices", "previous indices"


def _drafter(built: BuiltModel | None) -> BlockDrafter:
    assert built and isinstance(built.model, BlockDrafter)
    return built.model


class BlockContext(Component):
    """A part of the target, which so overwrites what the drafter cached for its masks."""

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        self._step = step

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        step = replace(self._step, positions=views["positions"])  # The target may have three axes.
        _drafter(self._shared.drafter).store_context(ops, step)


class MaskedBlock(Component):
    def sections(self) -> Mapping[str, Section]:
        return {"mask_numbers": Section(Padding.NO_SLOT), "later_block_tokens": Section()}

    def contents(self, layout: StepLayout) -> Contents:
        places, counts = _places(layout.query_offsets), np.diff(layout.query_offsets)
        return {
            "mask_numbers": places - 1,
            "later_block_tokens": counts.repeat(counts) - places - 1,
        }

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        cells = step.history, step.token_rows, step.positions
        step.tokens = ops.lookup(*cells, views["mask_numbers"], _drafter(self._built).mask_token)
        step.later_block_tokens = views["later_block_tokens"]


class ChainHead(Head):
    """The LM head runs once. Then all the first drafts are sampled, all the second, and so on."""

    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        limits = shared.limits
        self._depths = range(min(limits.draft_tokens, _drafter(built).most_drafts))
        rows = limits.logit_rows(limits.max_num_batched_tokens)
        self._scored_rows = min(rows, limits.max_num_seqs * len(self._depths))
        self.results = shared.backend.allocate(rows, 1, DType.INT32)

    def sections(self) -> Mapping[str, Section]:
        each_output = Section(capacity=self._shared.limits.logit_rows)
        names = (f"{name} at depth {depth}" for depth in self._depths for name in _CHAIN_SECTIONS)
        chain = dict.fromkeys(names, Section(capacity=self._shared.sequences))
        return chain | {"logit_rows": each_output, "logit_indices": each_output}

    def contents(self, layout: StepLayout) -> Contents:
        rows, indices = layout.output_rows, sampled_indices(self._built.model, layout)
        contents = {"logit_rows": rows, "logit_indices": indices}
        depths = _places(layout.output_offsets)[: self._scored_rows]
        for depth in self._depths:
            own = np.flatnonzero(depths == depth)
            values = own, rows[own], indices[own], (indices[own] - 1).clip(min=0)
            for name, one in zip(_CHAIN_SECTIONS, values, strict=True):
                contents[f"{name} at depth {depth}"] = one
        return contents

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        tables, model = self._shared.tables, _drafter(self._built)
        assert model.chain
        scores = model.logits(ops, outputs.slice(0, self._scored_rows))
        for depth in self._depths:
            own, rows, indices, previous = (
                views[f"{name} at depth {depth}"] for name in _CHAIN_SECTIONS
            )
            tokens = ops.lookup(tables.history, rows, previous)
            logits = model.chain(ops, ops.gather(scores, own), tokens)
            unread = ops.temporary(logits, RESULT_WORDS, DType.INT32)
            ops.sample(logits, rows, indices, tables.settings, tables.history, unread)
        results = self.results.joined(1, outputs.live)
        ops.emit(Lookup(results, tables.history, views["logit_rows"], views["logit_indices"]))

    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        history = self._shared.tables.history
        return [State("token history row", history, [chunk.row for chunk in chunks])]


def _places(offsets: HostArray) -> HostArray:
    """Number the members of each run from 0."""
    return np.arange(offsets[-1]) - offsets[:-1].repeat(np.diff(offsets))
