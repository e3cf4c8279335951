"""Small models that draft from a target's hidden states."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from ritorno.core.speculation import DraftStyle
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import DecoderConfig
from ritorno.layers.language_model import DecoderLayer, LanguageModel
from ritorno.layers.linear import linear
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs


class DraftHead(LanguageModel):
    """At each position it reads that token and the target's state before it, so it starts at 1."""

    state_size: int
    style = DraftStyle.CATCHING_UP

    def read_target(self, ops: Ops, taps: Sequence[Buffer], final: Buffer) -> Buffer:
        """Make what the head will find in `previous_hidden`, from the outputs of the target's
        layers and its final hidden state. This runs in the target's step."""
        return final

    def guess_state(self, ops: Ops, hidden: Buffer) -> Buffer:
        """Make what stands in for `read_target` at a drafted token, from the head's own output."""
        return hidden


class BlockDrafter(LanguageModel):
    """It drafts in one pass over the last token and mask tokens. They attend to each other, and to
    keys and values that it makes from the target's hidden states."""

    style = DraftStyle.BLOCK
    mask_token: int
    most_drafts: int
    predicts_next: bool
    """Whether a position gives the token after it, and not the one that its mask stands for."""
    chain: Callable[[Ops, Buffer, Buffer], Buffer] | None = None
    """If each draft depends on the last: the logits, from `logits` and the tokens before them."""

    @abstractmethod
    def store_context(self, ops: Ops, step: StepInputs) -> None:
        """Fill its caches for a step of the target, whose layers have all been tapped."""


@dataclass(frozen=True)
class MtpNames:
    """What a checkpoint calls the parts of its MTP head, other than the layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    embedding: str = "model.embed_tokens"
    head: str | None = None
    """Its own LM head, if it was trained with one."""


class MtpHead(DraftHead):
    """A multi-token prediction head, which shares the model's embeddings."""

    def __init__(
        self,
        config: DecoderConfig,
        blueprint: Blueprint,
        names: MtpNames,
        norm: Callable[[str], RmsNorm],
        layers: Sequence[DecoderLayer],
        rope: Rope | None,
    ) -> None:
        super().__init__(config, blueprint, names.embedding, rope, names.head or "lm_head")
        self._embedding_norm, self._hidden_norm = (
            norm(names.embedding_norm),
            norm(names.hidden_norm),
        )
        hidden = self.state_size = self.hidden_size
        self._projection = linear(blueprint.weights, {names.projection: hidden}, 2 * hidden)
        self._layers, self.norm = layers, norm(names.final_norm)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        return self.norm(ops, self.before_norm(ops, step))

    def before_norm(self, ops: Ops, step: StepInputs) -> Buffer:
        assert step.previous_hidden
        embeddings = self._embedding_norm(ops, self.embed(ops, step))
        both = ops.concatenate(embeddings, self._hidden_norm(ops, step.previous_hidden))
        hidden, angles = self._projection(ops, both), self.angles(ops, step)
        for layer in self._layers:
            hidden = layer(ops, hidden, step, angles)
        return hidden


class StreamsHead(DraftHead):
    """An MTP head that reads the target's residual streams, before they are mixed into one."""

    def read_target(self, ops: Ops, taps: Sequence[Buffer], final: Buffer) -> Buffer:
        return taps[-1]

    def each_stream(self, ops: Ops, streams: Buffer, make: Callable[[Buffer], Buffer]) -> Buffer:
        each = streams.split_columns(*[self.hidden_size] * (self.state_size // self.hidden_size))
        return reduce(ops.concatenate, [make(stream) for stream in each])
