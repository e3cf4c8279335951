"""Which graphs to capture: a pure function of the flags, the limits and the model's ops."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum

from ritorno.core.graph_config import GraphConfig, GraphMode
from ritorno.ir.launch import Support

DEFAULT_MAX_SIZE = 512


class Kind(StrEnum):
    DECODE = "decode"
    MIXED = "mixed"
    """A step with any prefill in it."""
    DRAFT = "draft"
    """A pass of a drafter, whether it catches up or drafts."""
    ENCODER = "encoder"
    """A run of the vision encoder."""
    AUDIO = "audio"
    """A run of the audio encoder."""


TARGET_KINDS = (Kind.DECODE, Kind.MIXED)
"""The steps of the language model that is served."""
ENCODER_KINDS = (Kind.ENCODER, Kind.AUDIO)


class Fallback(StrEnum):
    """Why a step ran eagerly."""

    DISABLED = "disabled"
    MODE = "mode"
    UNSUPPORTED_OP = "unsupported_op"
    LONG_PREFILL = "long_prefill"
    TOO_MANY_TOKENS = "too_many_tokens"
    IMAGE_TOO_LARGE = "image_too_large"
    RETIRED = "retired"


@dataclass(frozen=True)
class GraphKey:
    kind: Kind
    size: int

    def __str__(self) -> str:
        return f"{self.kind} graph of size {self.size}"


@dataclass(frozen=True)
class StepLimits:
    max_sequences: int
    max_tokens: int
    draft_tokens: int = 0
    encoder_budgets: tuple[int, ...] = ()
    has_drafter: bool = False
    decodes: bool = True
    max_context: int = 0
    usual_sizes: tuple[int, ...] = ()
    """The device's own candidates for the capture list, if it has any."""
    audio_budgets: tuple[int, ...] = ()

    @property
    def budgets(self) -> dict[Kind, tuple[int, ...]]:
        """The sizes of the graphs of each encoder that there is."""
        each = zip(ENCODER_KINDS, (self.encoder_budgets, self.audio_budgets), strict=True)
        return {kind: sizes for kind, sizes in each if sizes}

    @property
    def kinds(self) -> tuple[Kind, ...]:
        drafter = (Kind.DRAFT,) * self.has_drafter
        target = TARGET_KINDS if self.decodes else (Kind.MIXED,)
        return (*target, *drafter, *self.budgets)

    def smallest(self, kind: Kind) -> int:
        return self.budgets.get(kind, [1])[0]

    def largest(self, kind: Kind) -> int:
        """The most tokens that a step of this kind can have, or an encoder's graph."""
        if kind in ENCODER_KINDS:
            return self.budgets[kind][-1]
        if kind is not Kind.DECODE:
            return self.max_tokens
        return min(self.max_sequences * (self.draft_tokens + 1), self.max_tokens)

    def support_needed(self, kind: Kind) -> Support:
        """The lowest level of op that a graph of this kind can hold."""
        if kind is not Kind.DECODE:
            return Support.ALWAYS
        return Support.UNIFORM_BATCH if self.draft_tokens else Support.UNIFORM_SINGLE_TOKEN_DECODE


@dataclass(frozen=True)
class CapturePlan:
    mode: GraphMode
    sizes: Mapping[Kind, tuple[int, ...]]
    """Ascending, for each kind of step that has graphs."""
    without_graphs: Mapping[Kind, Fallback]
    prefill_limit: int
    support: Support

    def is_piecewise(self, kind: Kind) -> bool:
        if kind in ENCODER_KINDS:
            return self.support < Support.ALWAYS
        if kind is Kind.DRAFT and self.support < Support.ALWAYS:
            return True
        return self.mode is GraphMode.PIECEWISE or (
            self.mode is GraphMode.FULL_AND_PIECEWISE and kind is Kind.MIXED
        )

    def graph_keys(self) -> list[GraphKey]:
        """Largest first, which is the order of capture."""
        keys = [GraphKey(kind, size) for kind, sizes in self.sizes.items() for size in sizes]
        return sorted(keys, key=lambda key: -key.size)


def make_plan(config: GraphConfig, limits: StepLimits, support: Support) -> CapturePlan:
    """`support` is the lowest level among the model's ops."""
    wanted = config.mode or GraphMode.FULL
    mode = allowed_mode(wanted, limits, support)
    without_graphs: dict[Kind, Fallback] = {}
    if wanted is GraphMode.NONE:
        without_graphs = dict.fromkeys(limits.kinds, Fallback.DISABLED)
    elif wanted is GraphMode.FULL_DECODE_ONLY:
        without_graphs[Kind.MIXED] = Fallback.MODE
        if mode is GraphMode.NONE:
            without_graphs[Kind.DECODE] = Fallback.UNSUPPORTED_OP
    elif config.only_prefill:
        without_graphs = dict.fromkeys((Kind.DECODE, Kind.DRAFT), Fallback.MODE)
    if config.encoder_graphs is False:
        without_graphs |= dict.fromkeys(limits.budgets, Fallback.DISABLED)

    # A model that pools has little but large steps.
    ceiling = DEFAULT_MAX_SIZE if limits.decodes else limits.max_tokens
    sizes = {
        kind: limits.budgets.get(kind)
        or capture_sizes(config, limits.largest(kind), ceiling, limits.usual_sizes)
        for kind in limits.kinds
        if kind not in without_graphs
    }
    prefill_limit = config.prefill_limit
    if prefill_limit is None:
        prefill_limit = config.max_capture_size or limits.max_tokens
    return CapturePlan(mode, sizes, without_graphs, prefill_limit, support)


def allowed_mode(wanted: GraphMode, limits: StepLimits, support: Support) -> GraphMode:
    """`wanted`, or the nearest lower mode whose full graphs can hold every op."""
    if wanted is GraphMode.FULL and support < limits.support_needed(Kind.MIXED):
        wanted = GraphMode.FULL_AND_PIECEWISE
    if support < limits.support_needed(Kind.DECODE):
        if wanted is GraphMode.FULL_AND_PIECEWISE:
            return GraphMode.PIECEWISE
        if wanted is GraphMode.FULL_DECODE_ONLY:
            return GraphMode.NONE
    return wanted


def capture_sizes(
    config: GraphConfig,
    largest_step: int,
    usual_ceiling: int = DEFAULT_MAX_SIZE,
    usual_sizes: tuple[int, ...] = (),
) -> tuple[int, ...]:
    """The candidates below the cap, then the cap itself, so that the largest step replays too."""
    ceiling = config.max_capture_size or max(config.capture_sizes or [usual_ceiling])
    cap = min(ceiling, largest_step)
    candidates = sorted(set(config.capture_sizes or usual_sizes)) or _default_sizes()
    return (*itertools.takewhile(lambda size: size < cap, candidates), cap)


def _default_sizes() -> Iterator[int]:
    return itertools.chain(
        (1, 2, 4),
        range(8, 128, 8),
        range(128, 256, 16),
        range(256, 1024, 32),
        itertools.count(1024, 256),
    )
