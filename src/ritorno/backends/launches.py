"""One class for each op. An instance is a launch: the op with its buffers and scalars."""

from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from ritorno.backends.buffers import Buffer, KVCache, Matrix, Sequences


class Support(IntEnum):
    """The steps in which a launch stays right when it is frozen into a graph."""

    NEVER = 0
    UNIFORM_SINGLE_TOKEN_DECODE = 1
    UNIFORM_BATCH = 2
    ALWAYS = 3


@dataclass(eq=False)
class Launch:
    """Computes the live rows of `out`. A temporary that it reads must be a field of its own."""

    support: ClassVar[Support] = Support.ALWAYS
    cuts_pieces: ClassVar[bool] = False
    """Whether it runs outside the pieces of a piecewise graph even when its support would do."""

    out: Buffer

    @property
    def name(self) -> str:
        return type(self).__name__

    def buffers(self) -> list[Buffer]:
        return [value for value in vars(self).values() if type(value) is Buffer]


@dataclass(eq=False)
class Lookup(Launch):
    table: Buffer
    rows: Buffer
    columns: Buffer


@dataclass(eq=False)
class Embed(Launch):
    tokens: Buffer
    table: Matrix


@dataclass(eq=False)
class Gather(Launch):
    source: Buffer
    indices: Buffer


@dataclass(eq=False)
class RmsNorm(Launch):
    source: Buffer
    weight: Buffer
    epsilon: float


@dataclass(eq=False)
class Linear(Launch):
    source: Buffer
    weight: Matrix
    bias: Buffer | None
    residual: Buffer | None


@dataclass(eq=False)
class RopeAngles(Launch):
    positions: Buffer
    frequencies: Buffer
    scale: float


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm over each query head and each key head."""

    query: Buffer
    key: Buffer
    epsilon: float


@dataclass(eq=False)
class RopeAndCache(Launch):
    projected: Buffer
    angles: Buffer
    slots: Buffer
    cache: KVCache
    norms: HeadNorms | None


@dataclass(eq=False)
class PagedAttention(Launch):
    cuts_pieces = True

    queries: Buffer
    sequences: Sequences
    cache: KVCache
    scale: float
    window: int | None


@dataclass(eq=False)
class Sample(Launch):
    logits: Buffer
    table_rows: Buffer
    indices: Buffer
    settings: Buffer
    history: Buffer
