"""The buffers through which a model sees a step."""

from dataclasses import dataclass

from ritorno.backends.buffers import Buffer, Sequences


@dataclass(frozen=True)
class StepInputs:
    tokens: Buffer
    positions: Buffer
    slots: Buffer
    """Where in the KV cache each token's keys and values go."""
    sequences: Sequences
    output_rows: Buffer
    """The tokens whose final hidden states are wanted."""
