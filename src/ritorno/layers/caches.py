"""The kinds of memory that a layer can keep for a sequence from step to step.

A layer declares one with its Blueprint, and uses it as a handle. The runner allocates the memory,
and the scheduler has an allocator for each kind.
"""

from dataclasses import dataclass

from ritorno.ir.buffers import CacheShape


@dataclass(frozen=True, eq=False)
class KvSpec:
    """Keys and values in paged blocks. Make one with the functions below."""

    shape: CacheShape
    window: int | None = None
    owner: "KvSpec | None" = None


def full_cache(heads: int, key_size: int, value_size: int) -> KvSpec:
    """Keep every token's keys and values."""
    return KvSpec(CacheShape(heads, key_size, value_size))


def window_cache(heads: int, key_size: int, value_size: int, window: int) -> KvSpec:
    """Keep the last `window` tokens. The blocks behind them go back to the pool."""
    return KvSpec(CacheShape(heads, key_size, value_size), window)


def latent_cache(key_size: int, value_size: int) -> KvSpec:
    """Keep one key for each token, which all heads read, and whose start is the value too."""
    return KvSpec(CacheShape(1, key_size, value_size, is_latent=True))


def shared_cache(owner: KvSpec) -> KvSpec:
    """Keep nothing, and read what an earlier layer stores."""
    return KvSpec(owner.shape, owner.window, owner.owner or owner)


@dataclass(frozen=True, eq=False)
class PooledSpec:
    """One key for each group of so many tokens, kept beside the blocks of the full caches."""

    group_keys: int
    size: int


@dataclass(frozen=True, eq=False)
class StateSpec:
    """A recurrent state: so many float32 values for a sequence, however long it is."""

    floats: int


@dataclass(frozen=True, eq=False)
class CrossSpec:
    """The keys and values of a clip, which the encoder writes once and every token reads."""

    shape: CacheShape
