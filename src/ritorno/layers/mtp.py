"""The start of a multi-token prediction head."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.linear import Linear
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs


@dataclass(frozen=True)
class MtpInput:
    """Joins each token's embedding with the final hidden state of the token before it."""

    embedding_norm: RmsNorm
    hidden_norm: RmsNorm
    projection: Linear

    def __call__(self, ops: Ops, embeddings: Buffer, step: StepInputs) -> Buffer:
        assert step.previous_hidden
        parts = self.embedding_norm(ops, embeddings), self.hidden_norm(ops, step.previous_hidden)
        return self.projection(ops, ops.concatenate(*parts))
