"""The buffers through which a model sees a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ritorno.ir.buffers import Buffer, KVCache, PooledKeys, Recurrence, Sequences
from ritorno.ir.ops import Ops
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.ir.ops.select_keys import Selection
from ritorno.layers.caches import CrossSpec, KvSpec, PooledSpec, StateSpec


@dataclass(frozen=True)
class PagedKv:
    """One layer's cache, and where the step's tokens are in it."""

    cache: KVCache
    slots: Buffer
    sequences: Sequences


@dataclass(frozen=True)
class PooledCache:
    keys: PooledKeys
    slots: Buffer
    """For a token that ends a group, that group's row of the keys, and for any other -1."""
    group_starts: Buffer
    """For a token that ends a group, the position of the group's first."""

    def store(self, ops: Ops, keys: Buffer) -> None:
        """Keep the rows of the tokens that end groups."""
        ops.scatter(keys, self.slots, self.keys.rows)


@dataclass(frozen=True)
class Clips:
    """Where each sequence's clip is in the cross-attention caches."""

    caches: Mapping[CrossSpec, KVCache]
    sequences: Sequences
    visible: Visibility

    def attend(self, ops: Ops, spec: CrossSpec, queries: Buffer) -> Buffer:
        scale = spec.shape.key_size**-0.5
        return ops.paged_attention(queries, self.sequences, self.caches[spec], scale, self.visible)


@dataclass
class StepInputs:
    """The runner's components each fill their own part."""

    tokens: Buffer
    positions: Buffer
    history: Buffer
    """Each request's tokens, in its row."""
    token_rows: Buffer
    caches: dict[KvSpec, PagedKv] = field(default_factory=dict)
    pooled: dict[PooledSpec, PooledCache] = field(default_factory=dict)
    states: dict[StateSpec, tuple[Recurrence, Buffer]] = field(default_factory=dict)
    media: tuple[Buffer, Buffer] | None = None
    """The media cache, and for each token the row of it that replaces its embedding, or -1."""
    grid_positions: Buffer | None = None
    """For M-RoPE: each token's time, row and column."""
    later_image_tokens: Buffer | None = None
    """For each token of an image, how many of that image follow it, if they may see each other."""
    clips: Clips | None = None
    alignment_queries: Buffer | None = None
    """A model that has alignment heads leaves their queries here."""
    previous_hidden: Buffer | None = None
    """For a draft head: what it has read of the target at the token before each."""
    later_block_tokens: Buffer | None = None
    """For a block drafter: how many tokens of its block follow each."""
    long_rope_positions: Buffer | None = None
    """A token's position is in the first of two columns if its sequence is short, and otherwise in
    the second. The other has 0."""
    text_offsets: Buffer | None = None
    """For an encoder: where each text begins, and where the last one ends."""
    token_types: Buffer | None = None
    selection: Selection | None = None
    """The last one that an index made, which later layers may share."""
    taps: list[Buffer] = field(default_factory=list)
    """The output of each layer so far, which a draft head may read, and a stage may end at."""

    def tap(self, hidden: Buffer) -> Buffer:
        """A model passes each layer's output through this."""
        self.taps.append(hidden)
        return hidden

    def store_kv(self, ops: Ops, spec: KvSpec, keys: Buffer, values: Buffer | None = None) -> None:
        paged = self.caches[spec]
        ops.store_kv(keys, values, paged.slots, paged.cache)

    def attend(
        self,
        ops: Ops,
        spec: KvSpec,
        queries: Buffer,
        scale: float,
        visible: Visibility | None = None,
        sinks: Buffer | None = None,
        cap: float = 0,
    ) -> Buffer:
        """The window is always the cache's."""
        paged = self.caches[spec.owner or spec]
        visible = replace(visible or Visibility(), window=spec.window)
        sequences, cache = paged.sequences, paged.cache
        return ops.paged_attention(queries, sequences, cache, scale, visible, sinks, cap)
