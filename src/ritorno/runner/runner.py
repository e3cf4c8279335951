"""Runs scheduled steps: the encoder, then a drafter, then one replay of the target that goes from
token ids to sampled token ids."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ritorno.core.config import EngineConfig
from ritorno.core.limits import Limits
from ritorno.core.request_limits import MAX_TOP_LOGPROBS
from ritorno.core.step import MEDIA, Chunk, Step, StepResult
from ritorno.core.team import ALONE, Team
from ritorno.devices.base.interface import Backend
from ritorno.graphs.dispatch import StepShape
from ritorno.graphs.executor import GraphExecutor
from ritorno.graphs.plan import ENCODER_KINDS, TARGET_KINDS, GraphKey, Kind, StepLimits
from ritorno.graphs.self_check import Mismatch
from ritorno.ir.buffers import Buffer
from ritorno.ir.host_arrays import HostArray, as_float32
from ritorno.ir.sampling import decode_logprobs, decode_margin, decode_tokens, not_finite_rows
from ritorno.layers.draft_heads import BlockDrafter
from ritorno.runner.components.blocks import ChainHead
from ritorno.runner.components.clips import Alignments
from ritorno.runner.components.component import BuiltModel, Shared
from ritorno.runner.components.heads import SamplingHead
from ritorno.runner.components.pooling import PoolingHead
from ritorno.runner.costs import Costs
from ritorno.runner.draft_passes import draft_passes
from ritorno.runner.encoders import Encoders, allocate_media_cache
from ritorno.runner.long_lists import lengthened
from ritorno.runner.network import Network, components_of
from ritorno.runner.orders import Draft, Masks, Recapture, Submit
from ritorno.runner.synthetic import warm_up_chunks
from ritorno.runner.tables import RequestTables
from ritorno.runner.tiered_memory import TieredMemory

PendingResult = Callable[[], StepResult]
SampledDrafts = Callable[[], Mapping[int, Sequence[int]]]
"""Waits for the drafter, and returns its tokens by row."""


class _Drafted(NamedTuple):
    """A step whose encoder and drafter have been started."""

    step: Step
    mismatches: list[Mismatch | None]
    sampled: Callable[[], dict[int, list[int]]]
    margins: Sequence[float] = ()


def memory_costs(
    backend: Backend, target: BuiltModel, drafter: BuiltModel | None, block_size: int
) -> Costs:
    parts = [(target, one) for one in components_of(target, drafter)]
    parts += [(drafter, one) for one in components_of(drafter)] if drafter else []
    each = (component.costs(backend, built, block_size) for built, component in parts)
    return sum(each, Costs(vocab_size=target.model.vocab_size))


def shape_of(chunks: Sequence[Chunk], limits: Limits) -> StepShape:
    tokens = sum([chunk.end - chunk.start for chunk in chunks])
    prefill_blocks = [limits.blocks_for(chunk.start) for chunk in chunks if chunk.is_prefill]
    if not prefill_blocks:
        return StepShape(Kind.DECODE, tokens)
    return StepShape(Kind.MIXED, tokens, sum(prefill_blocks) * limits.block_size)


class Runner:
    executor: GraphExecutor
    tiers: TieredMemory | None = None

    def __init__(
        self,
        backend: Backend,
        target: BuiltModel,
        drafter: BuiltModel | None,
        limits: Limits,
        passes: bool = True,
        team: Team = ALONE,
        expects_drafter: bool = False,
        late_head: BuiltModel | None = None,
    ) -> None:
        """Nothing can run until `capture`. A drafter that is expected is a self-drafter, unless
        it is the `late_head`, for which the target keeps its hidden states from the start."""
        self.late_head, served = late_head, drafter or late_head
        self.team = team
        self.backend = backend
        self.limits = limits
        self._tables = RequestTables(backend, limits, target.model.vocab_size)
        self._drafted: _Drafted | None = None
        self._passes, self._timed = passes, list[tuple[int, float]]()
        self._shared = shared = Shared(backend, limits, self._tables, drafter=served)
        shared.lends_states = served.is_self_drafter if served else expects_drafter
        if limits.media:
            shared.media_cache = allocate_media_cache(backend, target.model, limits.media)
        self._head = (PoolingHead if target.pooler else SamplingHead)(shared, target)
        self.target = Network(shared, target, components_of(target, served), self._head, passes)
        self.recorders = recorders = dict.fromkeys(
            [Kind.MIXED] if target.pooler else TARGET_KINDS, self.target.recorder
        )
        self.drafter: Network | None = None
        if drafter:
            self.drafter = self._drafter_network(drafter)
            recorders[Kind.DRAFT] = self.drafter.recorder
        self.encoders = Encoders(shared, target, passes) if limits.media else None
        if self.encoders:
            recorders |= {kind: one.recorder for kind, one in self.encoders.by_kind.items()}
        each = (one for one in self.target.components if isinstance(one, Alignments))
        self._alignments = next(each, None)

    def step_bytes(self) -> int:
        """The arena, and what the encoders take beside it."""
        arena_bytes = max(recorder.arena.nbytes for recorder in self.recorders.values())
        return arena_bytes + (self.encoders.nbytes if self.encoders else 0)

    def cached(self) -> list[tuple[int, Buffer]]:
        """List the buffers that a prefix hit reuses, each with its kind of CachedItem."""
        own = [one for component in self.target.components for one in component.cached()]
        return [*own, (MEDIA, self.encoders.cache)] if self.encoders else own

    def working_memory(self) -> list[Buffer]:
        """List the large buffers that hold nothing of worth while no request or prefix is kept."""
        drafters = (
            [one for part in self.drafter.components for one in part.cached()]
            if self.drafter
            else []
        )
        return [*(buffer for _, buffer in [*self.cached(), *drafters]), self.executor.memory]

    def capture(self, config: EngineConfig) -> None:
        limits = self.limits
        step_limits = StepLimits(
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            limits.draft_tokens,
            encoder_budgets=limits.media.budgets if limits.media else (),
            audio_budgets=limits.media.audio_budgets if limits.media else (),
            has_drafter=bool(self.drafter),
            decodes=limits.vector_size is None,
            max_context=limits.max_model_len,
            usual_sizes=self.backend.defaults.capture_sizes,
        )
        self.executor = GraphExecutor(
            self.recorders,
            config.graphs,
            step_limits,
            # Weakly, so that no cycle keeps a dropped model's memory until the next collection.
            functools.partial(Runner._load_warm_up, weakref.proxy(self)),
            config.verify_graphs_every,
            self.team,
        )

    def add_late_drafter(self, built: BuiltModel) -> Network:
        """It must have been expected, and be loaded. Requests may be running."""
        self.drafter = self._drafter_network(built)
        self.executor.add_drafter(self.drafter.recorder)
        return self.drafter

    def recapture(self, sizes: tuple[int, ...]) -> None:
        self.executor.require_graphs()
        with self.team.together(Recapture(sizes)):
            self.executor.recapture(sizes)

    def network(self, kind: Kind) -> Network:
        return self.drafter if self.drafter and kind is Kind.DRAFT else self.target

    def draft(self, step: Step) -> SampledDrafts:
        """Start a step's encoder and drafter early, for a caller that needs the drafts to make the
        masks. The same step must then be submitted."""
        with self.team.together(Draft(step)):
            self._drafted = self._draft(step)
        return self._drafted.sampled

    def submit(self, step: Step, masks: Masks) -> PendingResult:
        """Start a step. The function returned collects it, and the next may be submitted first."""
        drafted, self._drafted = self._drafted, None
        drafted = drafted if drafted and drafted.step is step else None
        with self.team.together(Submit(None if drafted else step, masks)):
            return self._submit(drafted or self._draft(step), masks)

    def load(self, chunks: Sequence[Chunk], network: Network) -> None:
        self._tables.update(chunks)
        network.load(chunks)

    def _drafter_network(self, built: BuiltModel) -> Network:
        is_chained = isinstance(built.model, BlockDrafter) and built.model.chain
        head = (ChainHead if is_chained else SamplingHead)(self._shared, built)
        return Network(self._shared, built, components_of(built), head, self._passes)

    def _submit(self, drafted: _Drafted, masks: Masks) -> PendingResult:
        step, mismatches, sampled_drafts, margins = drafted
        chunks = [
            one.with_drafts(len(margins)) if margins and one.drafts else one for one in step.chunks
        ]
        if isinstance(self._head, PoolingHead):
            mismatches.append(self._run(self.target, chunks, shape_of(chunks, self.limits)))
            return functools.partial(self._pooled, self.target.read_results(chunks), mismatches)
        unmasked_drafts = self._load_masks(chunks, masks)
        mismatches.append(self._run(self.target, chunks, shape_of(chunks, self.limits)))
        listed, read = self._logprobs_wanted(chunks), self.target.read_results(chunks)
        long_lists, timed = self._read_long_lists(listed), self._timed
        alignments = self._alignments.read(chunks) if self._alignments else dict

        def collect() -> StepResult:
            entries, vocab_size = read(), self.target.model.vocab_size
            logprobs = {
                entry: decode_logprobs(entries[entry], min(count, vocab_size), named)
                for entry, count, named in listed
            }
            not_finite = not_finite_rows(entries)
            for entry, count, read_logits in long_lists:
                if entry not in not_finite:
                    (logits,) = as_float32(read_logits(), self.backend.activation_dtype)
                    logprobs[entry] = lengthened(logprobs[entry], logits, min(count, vocab_size))
            return StepResult(
                decode_tokens(entries),
                logprobs,
                _is_state_lost(mismatches),
                sampled_drafts(),
                margins,
                not_finite,
                unmasked_drafts,
                timings=timed,
                alignments=alignments(),
            )

        return collect

    def _draft(self, step: Step) -> _Drafted:
        self._timed = []
        self._tables.update(step.chunks)
        mismatches = self.encoders.encode(step.encodings, self.executor) if self.encoders else []
        if not (drafter := self.drafter):
            return _Drafted(step, mismatches, dict)
        passes, margins = [], []
        # Its samples land in the token history, where the next pass and the target find them.
        for pieces in draft_passes(step.chunks, self.limits, drafter.built):
            shape = StepShape(Kind.DRAFT, sum(piece.end - piece.start for piece in pieces))
            mismatches.append(self._run(drafter, pieces, shape))
            rows = [piece.row for piece in pieces for _ in piece.logit_positions]
            passes.append((rows, read := drafter.read_results(pieces)))
            if step.early_stop and rows:
                margins.append(decode_margin(read()[0]))
                if not step.early_stop.goes_on(margins):
                    break
        return _Drafted(step, mismatches, functools.cache(lambda: _drafts_by_row(passes)), margins)

    def _pooled(
        self, read: Callable[[], HostArray], mismatches: Sequence[Mismatch | None]
    ) -> StepResult:
        vectors = as_float32(read(), self.backend.activation_dtype)
        are_finite = np.isfinite(vectors.sum(axis=1)).tolist()
        not_finite = [row for row, is_finite in enumerate(are_finite) if not is_finite]
        return StepResult(
            [], {}, _is_state_lost(mismatches), not_finite=not_finite, vectors=vectors
        )

    def _load_masks(self, chunks: Sequence[Chunk], masks: Masks) -> set[int]:
        """Return the rows that lack the masks after their drafts, which cannot be accepted."""
        guided = {chunk.row: chunk.drafts + 1 for chunk in chunks if chunk.row in masks}
        unmasked = {row for row, count in guided.items() if len(masks[row]) < count}
        assert isinstance(self._head, SamplingHead)
        self._head.load_masks(
            {
                row: [masks[row][0]] * count if row in unmasked else masks[row][:count]
                for row, count in guided.items()
            }
        )
        return unmasked

    def _run(self, network: Network, chunks: Sequence[Chunk], shape: StepShape) -> Mismatch | None:
        started, extent = time.perf_counter(), network.load(chunks)
        if extent and extent.query > self.limits.draft_tokens + 1:
            # Static shapes pad every sequence to the longest context, so that one is what counts.
            context = max(shape.prefill_context, extent.context - shape.tokens)
            shape = replace(shape, prefill_context=max(context, shape.kind is Kind.DRAFT))
        mismatch = self.executor.run(shape, lambda: network.footprint(chunks))
        self._timed.append((shape.tokens, time.perf_counter() - started))
        return mismatch

    def _logprobs_wanted(self, chunks: Sequence[Chunk]) -> list[tuple[int, int, Sequence[int]]]:
        """The entries of the results that want log probabilities, each with how many best tokens
        to list and with the tokens that its request names."""
        wanted: list[tuple[int, int, Sequence[int]]] = []
        if self._tables.rows_with_logprobs.isdisjoint([chunk.row for chunk in chunks]):
            return wanted
        entries = itertools.count()
        for chunk in chunks:
            request = self._tables.requests[chunk.row]
            params = request.params
            for position, entry in zip(chunk.logit_positions, entries, strict=False):
                if position + 1 < len(request.prompt):
                    wanted.append((entry, params.prompt_logprobs or 0, ()))
                elif params.wants_logprobs:
                    wanted.append((entry, params.logprobs or 0, params.logprob_token_ids or ()))
        return wanted

    def _read_long_lists(
        self, listed: Sequence[tuple[int, int, Sequence[int]]]
    ) -> list[tuple[int, int, Callable[[], HostArray]]]:
        """Start copying the logits of the entries that list more tokens than the sampler does."""
        assert isinstance(self._head, SamplingHead)
        kept = self._head.kept_logits
        return [
            (entry, count, self.backend.read(kept.slice(entry, entry + 1)))
            for entry, count, named in listed
            if kept and count > MAX_TOP_LOGPROBS and not named
        ]

    def _load_warm_up(self, key: GraphKey) -> None:
        if self.encoders and key.kind in ENCODER_KINDS:
            self.encoders.by_kind[key.kind].load_random(key.size, key.size, writes=False)
        else:
            self.load(
                warm_up_chunks(key, self.limits, self._tables.spare_row), self.network(key.kind)
            )


def _is_state_lost(mismatches: Sequence[Mismatch | None]) -> bool:
    return any(mismatch and mismatch.wrote_outside for mismatch in mismatches)


def _drafts_by_row(
    passes: Sequence[tuple[list[int], Callable[[], HostArray]]],
) -> dict[int, list[int]]:
    drafts: dict[int, list[int]] = {}
    for rows, read in passes:
        for row, token in zip(rows, decode_tokens(read()), strict=True):
            drafts.setdefault(row, []).append(token)
    return drafts
