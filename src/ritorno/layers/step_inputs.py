"""The buffers through which a model sees a step."""

from collections.abc import Sequence
from dataclasses import dataclass

from ritorno.backends.buffers import Buffer, KVCache, Recurrence, Sequences


@dataclass(frozen=True)
class StepInputs:
    tokens: Buffer
    positions: Buffer
    """With a column for each of the model's axes."""
    slots: Buffer
    """Where in the KV cache each token's keys and values go."""
    sequences: Sequences
    recurrence: Recurrence
    output_rows: Buffer | None
    """The tokens whose final hidden states are wanted, if not all."""
    caches: Sequence[KVCache]
    states: Sequence[Buffer]
    """Like the caches, by the numbers that the model's Blueprint gave out."""
    image_cache: Buffer | None = None
    image_rows: Buffer | None = None
    """For each token, the row of the image cache that replaces its embedding, if not negative."""
    previous_hidden: Buffer | None = None
    """For an MTP head: the final hidden state of the token before each."""


@dataclass(frozen=True)
class Pass:
    """What every layer of one forward pass may read."""

    step: StepInputs
    embeddings: Buffer
    angles: Buffer | None
