"""Runs scheduled steps: one replay goes from token ids to sampled token ids."""

from collections.abc import Callable, Sequence

from ritorno.backends.buffers import DType, Recurrence, Sequences
from ritorno.backends.interface import Backend
from ritorno.backends.ops import Ops
from ritorno.backends.sampling import RESULT_WORDS, decode_logprobs, decode_tokens
from ritorno.core.config import EngineConfig, Limits
from ritorno.core.messages import EngineRequest
from ritorno.core.step import NO_SLOT, Chunk, StepResult
from ritorno.graphs.executor import GraphExecutor
from ritorno.graphs.plan import TARGET_KINDS, GraphKey, Kind, StepLimits
from ritorno.graphs.recorder import Recorder
from ritorno.graphs.self_check import Footprint, Mismatch, State
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.interface import Model
from ritorno.runner import layout
from ritorno.runner.images import ImageRunner
from ritorno.runner.rehearsal import warm_up_chunks
from ritorno.runner.step_buffer import StepBuffer
from ritorno.runner.tables import RequestTables

# A row of logits can be over half a megabyte, so only this many exist at a time.
LOGIT_ROWS = 64

PendingResult = Callable[[], StepResult]


class Runner:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        blueprint: Blueprint,
        cache_dtype: DType,
        limits: Limits,
        config: EngineConfig,
    ) -> None:
        self.backend = backend
        self.model = model
        self.caches = [
            backend.allocate_cache(shape, limits.num_blocks, limits.block_size, cache_dtype)
            for shape in blueprint.caches
        ]
        self.states = [
            backend.allocate(limits.state_slots, floats, DType.FLOAT32)
            for floats in blueprint.states
        ]
        self.limits = limits
        self._tables = RequestTables(backend, limits, model.vocab_size)
        sections = layout.sections(limits)
        self.images = None
        if model.encoder and limits.images:
            self.images = ImageRunner(backend, model.encoder, limits.images)
        self._has_image_sections = bool(self.images) or model.position_axes > 1
        if self._has_image_sections:
            sections |= layout.image_sections(limits, model.position_axes)
        self._step_buffer = StepBuffer(backend, sections)
        self._results = backend.allocate(limits.max_num_batched_tokens, RESULT_WORDS, DType.INT32)
        self._requests: dict[int, EngineRequest] = {}  # By row.
        recorders = dict.fromkeys(
            TARGET_KINDS, Recorder(backend, self._trace, limits.max_num_batched_tokens)
        )
        if self.images:
            recorders[Kind.ENCODER] = self.images.recorder
        budgets = limits.images.budgets if limits.images else ()
        self.executor = GraphExecutor(
            recorders,
            config.graphs,
            StepLimits(limits.max_num_seqs, limits.max_num_batched_tokens, encoder_budgets=budgets),
            self._load_warm_up,
            config.verify_graphs_every,
        )

    def submit(self, chunks: Sequence[Chunk]) -> PendingResult:
        """Start a step. The function returned collects it, and the next may be submitted first."""
        mismatches: list[Mismatch | None] = []
        if self.images:
            encodings = [encoding for chunk in chunks for encoding in chunk.encodings]
            mismatches += self.images.encode(encodings, self.executor)
        self.load(chunks)
        shape = layout.shape_of(chunks, self.limits)
        mismatches.append(self.executor.run(shape, lambda: self.footprint(chunks)))
        state_lost = any(mismatch and mismatch.wrote_outside for mismatch in mismatches)
        listed = self._logprobs_wanted(chunks)
        read = self.backend.read(self._results.slice(0, len(listed)))

        def collect() -> StepResult:
            rows = read()
            logprobs = {
                entry: decode_logprobs(rows[entry], min(count, self.model.vocab_size))
                for entry, count in enumerate(listed)
                if count is not None
            }
            return StepResult(decode_tokens(rows), logprobs, state_lost)

        return collect

    def load(self, chunks: Sequence[Chunk]) -> None:
        """Put a step's inputs where its launches will read them."""
        for chunk in chunks:
            if chunk.admission:
                self._requests[chunk.row] = chunk.admission.request
            self._tables.update(chunk)
        contents = layout.contents(chunks, self.limits.block_size)
        if self._has_image_sections:
            contents |= layout.image_contents(chunks, self._requests, self.model.position_axes)
        self._step_buffer.upload(contents)

    def footprint(self, chunks: Sequence[Chunk]) -> Footprint:
        block_size, blocks_for = self.limits.block_size, self.limits.blocks_for
        written = [
            block
            for chunk in chunks
            for block in chunk.blocks[chunk.start // block_size : blocks_for(chunk.end)]
        ]
        states = [
            State(f"layer {layer}'s KV block", cache.blocks, written)
            for layer, cache in enumerate(self.caches)
        ]
        slots = {slot for c in chunks for slot in (c.state.target, c.state.snapshot)} - {NO_SLOT}
        states += [
            State(f"recurrent state {number}'s slot", state, sorted(slots))
            for number, state in enumerate(self.states)
        ]
        states.append(State("token history row", self._tables.history, [c.row for c in chunks]))
        entries = sum(len(chunk.logit_positions) for chunk in chunks)
        return Footprint(states, self._results.slice(0, entries))

    def _logprobs_wanted(self, chunks: Sequence[Chunk]) -> list[int | None]:
        """For each entry of the results, how many best tokens to list, if anything."""
        wanted = []
        for chunk in chunks:
            request = self._requests[chunk.row]
            for position in chunk.logit_positions:
                in_prompt = position + 1 < len(request.prompt)
                params = request.params
                wanted.append(params.prompt_logprobs if in_prompt else params.logprobs)
        return wanted

    def _load_warm_up(self, key: GraphKey) -> None:
        if self.images and key.kind is Kind.ENCODER:
            self.images.load_random(key.size, key.size, writes=False)
        else:
            self.load(warm_up_chunks(key, self.limits, self._tables.spare_row))

    def _trace(self, ops: Ops, tokens: int) -> None:
        view, tables = self._step_buffer.view, self._tables
        sequences = min(tokens, self.limits.max_num_seqs)
        positions, offsets = view("positions", tokens), view("query_offsets", sequences + 1)
        step = StepInputs(
            tokens=ops.lookup(tables.history, view("token_rows", tokens), positions),
            positions=view("axis_positions", tokens) if self._has_image_sections else positions,
            slots=view("slots", tokens),
            sequences=Sequences(
                table_rows=view("table_rows", sequences),
                query_offsets=offsets,
                context_lengths=view("context_lengths", sequences),
                block_table=tables.blocks,
            ),
            recurrence=Recurrence(view("state_moves", sequences), offsets),
            output_rows=view("output_rows", tokens),
            caches=self.caches,
            states=self.states,
            image_cache=self.images.cache if self.images else None,
            image_rows=view("image_rows", tokens) if self.images else None,
        )
        hidden = self.model.forward(ops, step)

        rows, indices = view("logit_rows", tokens), view("logit_indices", tokens)
        assert rows.live is not None
        results = self._results.counted_by(rows.live.total)
        for start in range(0, tokens, LOGIT_ROWS):
            group = start, min(start + LOGIT_ROWS, tokens)
            ops.sample(
                self.model.logits(ops, hidden.slice(*group)),
                rows.slice(*group),
                indices.slice(*group),
                tables.settings,
                tables.history,
                results.slice(*group),
            )
