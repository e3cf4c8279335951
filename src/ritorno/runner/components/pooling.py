"""The head of a model that gives vectors or scores, and the inputs of an encoder."""

from collections.abc import Mapping

import numpy as np

from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.pool_rows import SPAN_WORDS
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.components.component import BuiltModel, Component, Contents, Shared, Views
from ritorno.runner.components.heads import Head
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout


class WholeTexts(Component):
    """Each of an encoder's chunks is a whole text, and they lie end to end."""

    def sections(self) -> Mapping[str, Section]:
        return {"token_types": Section()}

    def contents(self, layout: StepLayout) -> Contents:
        types = np.zeros(len(layout.positions), np.int32)
        if self._built.model.token_types > 1:
            requests = self._shared.tables.requests
            starts = layout.query_offsets.tolist()
            for chunk, start, end in zip(layout.chunks, starts, starts[1:], strict=False):
                if (second := requests[chunk.row].second_text) is not None:
                    types[start + second : end] = 1
        return {"token_types": types}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        step.token_types, step.text_offsets = views["token_types"], views["query_offsets"]


class PoolingHead(Head):
    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        assert built.pooler
        self._pooler, backend = built.pooler, shared.backend
        rows = shared.limits.logit_rows(shared.limits.max_num_batched_tokens)
        self.results = backend.allocate(rows, self._pooler.width, backend.activation_dtype)

    def sections(self) -> Mapping[str, Section]:
        capacity = self._shared.limits.logit_rows
        return {
            "spans": Section(width=SPAN_WORDS, capacity=capacity),
            "last_tokens": Section(capacity=capacity),
            "result_rows": Section(Padding.NO_SLOT, capacity=capacity),
        }

    def contents(self, layout: StepLayout) -> Contents:
        """It also chooses the output rows, so that a pass spares the last layer all the others."""
        last, requests = layout.output_tokens, self._shared.tables.requests
        # A step has few texts, and numpy would take longer over them than this loop does.
        spans: list[int] = []
        start = 0
        for chunk in layout.chunks:
            request = requests[chunk.row]
            for position in chunk.logit_positions:
                end = start + position - chunk.start + 1
                skipped = position if request.pools_each_token else request.unpooled_tokens
                first = min(start + skipped, end - 1)
                spans += first, end, first - start
            start += chunk.end - chunk.start
        return {
            "output_rows": spans[::SPAN_WORDS] if "cls" in self._pooler.pooling.modes else last,
            "spans": spans,
            "last_tokens": last,
            "result_rows": range(len(last)),
        }

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        # These have the same rows, and ops want to see that from one count.
        spans, last = (views[name].joined(1, outputs.live) for name in ("spans", "last_tokens"))
        rows = self._pooler(ops, hidden, outputs, spans, last)
        ops.scatter(rows, views["result_rows"], self.results)
