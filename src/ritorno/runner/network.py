"""A language model with its components and its step buffer: the target, or a drafter."""

import math
import sys
from collections.abc import Callable, Sequence

from ritorno.core.speculation import MAX_DRAFT_TOKENS, DrafterFacts, DraftStyle, StepCost
from ritorno.core.step import Chunk
from ritorno.devices.base.buckets import StaticShapes
from ritorno.graphs.recorder import Recorder
from ritorno.graphs.self_check import Footprint
from ritorno.ir.buffers import Storage
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops import Ops
from ritorno.ir.ops.grouped_linear import GroupedLinear
from ritorno.ir.ops.linear import Linear
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.reference import Extent
from ritorno.ir.stages import LayeredStep
from ritorno.layers.draft_heads import BlockDrafter, DraftHead
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.components.adapters import Adapters
from ritorno.runner.components.blocks import BlockContext, MaskedBlock
from ritorno.runner.components.clips import Alignments, CrossCaches
from ritorno.runner.components.component import BuiltModel, Component, Rows, Shared
from ritorno.runner.components.heads import Head
from ritorno.runner.components.hidden_states import (
    AnchoredPositions,
    HiddenStateReader,
    HiddenStateWriter,
)
from ritorno.runner.components.kv_caches import KvCaches
from ritorno.runner.components.long_rope import LongRopePositions
from ritorno.runner.components.media import GridPositions, LaterImageTokens, MediaEmbeddings
from ritorno.runner.components.pooled_caches import PooledCaches
from ritorno.runner.components.pooling import WholeTexts
from ritorno.runner.components.states import RecurrentStates
from ritorno.runner.step_buffer import Padding, Section, StepBuffer
from ritorno.runner.step_layout import StepLayout


def components_of(built: BuiltModel, drafter: BuiltModel | None = None) -> list[type[Component]]:
    """List what a model needs beside its head. `drafter` is a target's own."""
    needed = {
        KvCaches: built.blueprint.caches,
        PooledCaches: built.blueprint.pooled,
        RecurrentStates: built.blueprint.states,
        Adapters: not built.is_drafter and built.blueprint.weights.adapter_sites,
        WholeTexts: built.model.is_bidirectional,
        CrossCaches: built.blueprint.cross_caches,
        Alignments: built.blueprint.cross_caches and not built.is_drafter,
        MediaEmbeddings: built.model.embeds_media,
        LaterImageTokens: built.model.encoder and built.model.encoder.shape.is_seen_whole,
        GridPositions: built.model.position_axes > 1,
        LongRopePositions: built.blueprint.short_rope_length,
        HiddenStateWriter: drafter and isinstance(drafter.model, DraftHead),
        HiddenStateReader: isinstance(built.model, DraftHead),
        AnchoredPositions: built.style is DraftStyle.ANCHORED,
        BlockContext: drafter and drafter.style is DraftStyle.BLOCK,
        MaskedBlock: built.style is DraftStyle.BLOCK,
    }
    return [component for component, is_needed in needed.items() if is_needed]


class Network:
    all_stages: LayeredStep
    """The largest step as it was traced, before any pass."""

    def __init__(
        self,
        shared: Shared,
        built: BuiltModel,
        components: Sequence[type[Component]],
        head: Head,
        passes: bool,
    ) -> None:
        self.built, self.model = built, built.model
        self.components = [*(component(shared, built) for component in components), head]
        self._shared, self._head = shared, head
        self._static_shapes = shared.backend if isinstance(shared.backend, StaticShapes) else None
        sections = dict.fromkeys(("token_rows", "positions"), Section())
        sections["output_rows"] = Section(capacity=shared.limits.logit_rows)
        sections["query_offsets"] = Section(
            Padding.REPEAT_LAST, capacity=lambda tokens: shared.sequences(tokens) + 1
        )
        for component in self.components:
            sections |= component.sections()
        max_tokens = shared.limits.max_num_batched_tokens
        self._step_buffer = StepBuffer(shared.backend, sections, max_tokens)
        self.recorder = Recorder(shared.backend, self._trace, max_tokens, passes, built.place)

    def load(self, chunks: Sequence[Chunk]) -> Extent | None:
        """Put a step's inputs where its launches will read them. The tables must be up to date.
        Return the step's extent, if the device needs it."""
        layout = StepLayout(chunks)
        contents: dict[str, Sequence[int] | HostArray] = {
            "token_rows": layout.token_rows,
            "positions": layout.positions,
            "output_rows": layout.output_tokens,
            "query_offsets": layout.query_offsets,
        }
        for component in self.components:
            contents |= component.contents(layout)
        self._step_buffer.upload(contents)
        if not self._static_shapes:
            return None
        query, context = max(len(one.span) for one in chunks), max(one.end for one in chunks)
        is_plain = self._shared.tables.rows_with_options.isdisjoint(one.row for one in chunks)
        self._static_shapes.set_extent(extent := Extent(len(chunks), query, context, is_plain))
        return extent

    def read_results(self, chunks: Sequence[Chunk]) -> Callable[[], HostArray]:
        return self._shared.backend.read(self._head.live_results(chunks))

    def footprint(self, chunks: Sequence[Chunk]) -> Footprint:
        states = [state for component in self.components for state in component.written(chunks)]
        return Footprint(states, self._head.live_results(chunks))

    def context_rows(self, chunks: Sequence[Chunk]) -> Rows:
        return [rows for component in self.components for rows in component.context(chunks)]

    def memory(self) -> dict[object, Storage]:
        """Map the spec of each of the layers' caches and states to its memory."""
        each = (component.memory().items() for component in self.components)
        return {spec: buffer.storage for items in each for spec, buffer in items}

    def possible_cuts(self) -> list[int]:
        """The first stage samples and encodes, so its layers alone can read the tokens and the
        images."""
        first_stages = filter(None, (self._shared.tables.history, self._shared.media_cache))
        pinned = [buffer.storage for buffer in first_stages]
        return self.all_stages.possible_cuts(self.memory().values(), pinned)

    def cost(self) -> StepCost:
        dense = experts = multiplies = 0
        share = 1.0
        for launch in self.all_stages.launches:
            if isinstance(launch, Linear | GroupedLinear) and launch.out.resized(1).rows:
                weight = launch.weight
                values = weight.stored_rows * weight.inputs
                if isinstance(launch, Linear):
                    multiplies += values
                    dense += weight.format.bytes_for(values, weight.dtype)
                else:
                    multiplies += values * launch.top_k
                    experts += weight.format.bytes_for(values, weight.dtype) * weight.data.rows
                    share = launch.top_k / weight.data.rows
        return StepCost(
            dense, multiplies / self._shared.backend.multiplies_per_byte, experts, share
        )

    def drafter_facts(self) -> DrafterFacts:
        model, built = self.model, self.built
        assert built.style
        return DrafterFacts(
            self.cost(),
            model.max_positions,
            bool(built.blueprint.states),
            built.style,
            isinstance(model, DraftHead),
            model.most_drafts if isinstance(model, BlockDrafter) else MAX_DRAFT_TOKENS,
            self._shared.can_stop_early(built),
        )

    def break_even_context(self) -> int:
        """Return the context at which attention takes as many multiplies as the weights do."""
        per_key = sum(
            launch.queries.columns + launch.out.columns
            for launch in self.all_stages.launches
            if isinstance(launch, PagedAttention) and not launch.visible.window
        )
        multiplies = self.cost().token_cost * self._shared.backend.multiplies_per_byte
        return math.ceil(multiplies / per_key) if per_key else sys.maxsize

    def _trace(self, ops: Ops) -> None:
        views = self._step_buffer.views
        history, rows, positions = (
            self._shared.tables.history,
            views["token_rows"],
            views["positions"],
        )
        stand_in = self.model.media_stand_in
        images = None if stand_in is None else views.get("media_rows")
        tokens = ops.lookup(history, rows, positions, images, stand_in or 0)
        step = StepInputs(tokens, positions, history, rows)
        for component in self.components:
            component.before_model(ops, views, step)
        hidden = self.model.forward(ops, step)
        outputs = ops.gather(hidden, views["output_rows"])
        for component in self.components:
            component.after_model(ops, views, hidden, outputs)
        self.all_stages, built = LayeredStep(ops.launches, step.taps, outputs), self.built
        if built.cuts:
            ops.launches = self.all_stages.stage(built.cuts, built.place)
        elif built.place.stage:
            ops.launches = []
