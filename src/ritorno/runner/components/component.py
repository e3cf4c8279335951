"""What a network asks of each of its parts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ritorno.core.limits import Limits
from ritorno.core.speculation import DraftStyle
from ritorno.core.step import Chunk
from ritorno.devices.base.interface import Backend
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import Buffer, DType, KVCache
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops import Ops
from ritorno.ir.splits import Place
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.language_model import Model
from ritorno.layers.pooler import Pooler
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.costs import Costs
from ritorno.runner.step_buffer import Section
from ritorno.runner.step_layout import StepLayout
from ritorno.runner.tables import RequestTables

Views = Mapping[str, Buffer]
Contents = Mapping[str, Sequence[int] | HostArray]
Rows = list[tuple[Buffer, list[int]]]
Spec = TypeVar("Spec")
Memory = TypeVar("Memory")


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    blueprint: Blueprint
    cache_dtype: DType
    pooler: Pooler | None = None
    style: DraftStyle | None = None
    """None for a target."""
    cuts: Sequence[int] = ()
    """For each stage after the first, the layers before it. With none, the first runs them all."""
    elsewhere: Collection[object] = ()
    """The specs of the caches and states that other stages keep."""

    @property
    def place(self) -> Place:
        return self.blueprint.weights.place

    @property
    def is_drafter(self) -> bool:
        return self.style is not None

    @property
    def is_self_drafter(self) -> bool:
        return self.style is DraftStyle.SELF

    @property
    def catches_up(self) -> bool:
        return self.style is DraftStyle.CATCHING_UP

    @property
    def borrows_caches(self) -> bool:
        return self.is_drafter and not self.catches_up


@dataclass
class Shared:
    """What the components of a target and of its drafter have in common."""

    backend: Backend
    limits: Limits
    tables: RequestTables
    media_cache: Buffer | None = None
    hidden_cache: Buffer | None = None
    drafter: BuiltModel | None = None
    lends_states: bool = False
    """Whether the target's states need spare slots, for a self-drafter."""
    caches: list[KVCache] = field(default_factory=list)
    pooled_keys: list[Buffer] = field(default_factory=list)
    states: list[Buffer] = field(default_factory=list)
    cross_caches: list[KVCache] = field(default_factory=list)
    """These four are the target's, in the order of its blueprint."""

    def can_stop_early(self, built: BuiltModel) -> bool:
        """Whether it is a drafter whose margins the host can read between passes, at no cost, and
        whose steps may shrink with no change to a bit."""
        has_passes = built.is_drafter and built.style is not DraftStyle.BLOCK
        is_alone = built.place.stages == built.place.group.size == 1
        return has_passes and is_alone and self.backend.is_batch_invariant

    def sequences(self, tokens: int) -> int:
        """Return the most sequences in a step of so many tokens."""
        return min(tokens, self.limits.max_num_seqs)


def own_or_targets(
    built: BuiltModel,
    specs: Sequence[Spec],
    targets: list[Memory],
    allocate: Callable[[Spec], Memory],
) -> dict[Spec, Memory]:
    """Give each spec its memory. A target's is listed in `targets`, for a drafter to borrow."""
    if built.borrows_caches:
        return dict(zip(specs, targets, strict=True))
    memory = {spec: allocate(spec) for spec in specs}
    if not built.is_drafter:
        targets += memory.values()
    return memory


class Component:
    """A subclass overrides only what it has a part in."""

    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        """Allocate the memory that `costs` counts."""
        self._shared = shared
        self._built = built

    @staticmethod
    def costs(backend: Backend, built: BuiltModel, block_size: int) -> Costs:
        return Costs()

    def memory(self) -> Mapping[Any, Buffer]:
        """Give the buffer of each of the layers' specs that it serves."""
        return {}

    def cached(self) -> Sequence[tuple[int, Buffer]]:
        """List the buffers that a prefix hit reuses, each with its kind of CachedItem."""
        return []

    def sections(self) -> Mapping[str, Section]:
        """Name its sections of the step buffer."""
        return {}

    def contents(self, layout: StepLayout) -> Contents:
        """Fill its sections for a step. The tables are up to date."""
        return {}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        """Give the model its part of the inputs."""

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        """Take the final hidden states of all tokens, or only those of the output rows."""

    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        """List its lasting buffers for the self-check, with the rows that a step may write."""
        return []

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        """List the rows of floats that a step reads, which a made-up step must fill first."""
        return []
