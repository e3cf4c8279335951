"""The pre-norm decoder stack that every family's language model is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ritorno.backends.buffers import Buffer
from ritorno.backends.ops import Ops
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.layers.projection import Projection, RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import Pass, StepInputs
from ritorno.layers.vision import VisionEncoder


class Mixer(Protocol):
    """The part of a layer in which tokens see earlier ones."""

    output: Projection

    def mix(self, ops: Ops, source: Buffer, current: Pass) -> Buffer:
        """All that comes before `output`."""


class FeedForward(Protocol):
    def __call__(self, ops: Ops, source: Buffer, residual: Buffer, scale: float = 1) -> Buffer: ...


@dataclass(frozen=True)
class Block:
    mixer_norm: RmsNorm
    mixer: Mixer
    feed_forward: tuple[RmsNorm, FeedForward] | None = None
    residual_scale: float = 1
    prelude: Callable[[Ops, Buffer, Pass], Buffer] | None = None
    """Changes what the mixer reads, but not the residual."""

    def __call__(self, ops: Ops, hidden: Buffer, current: Pass, rows: Buffer | None) -> Buffer:
        """Only `rows` go on past the mixer, if any are named."""
        source = self.prelude(ops, hidden, current) if self.prelude else hidden
        mixed = self.mixer.mix(ops, self.mixer_norm(ops, source), current)
        if rows:
            mixed, hidden = ops.gather(mixed, rows), ops.gather(hidden, rows)
        hidden = self.mixer.output(ops, mixed, hidden, self.residual_scale)
        if not self.feed_forward:
            return hidden
        norm, feed_forward = self.feed_forward
        return feed_forward(ops, norm(ops, hidden), hidden, self.residual_scale)


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        blocks: Sequence[Block],
        norm: RmsNorm,
        rope: Rope | None,
        *,
        embedding: str = "model.embed_tokens",
        tied_by_default: bool = False,
        default_positions: int = 2048,
        embedding_scale: float = 1,
        logits_scale: float = 1,
        entry: Callable[[Ops, Pass], Buffer] | None = None,
    ) -> None:
        """`entry` makes the first block's input, if that is not just the embeddings."""
        self.hidden_size = hidden = config.size("hidden_size")
        self.encoder: VisionEncoder | None = None
        self.position_axes = rope.axes if rope else 1
        self.vocab_size = config.size("vocab_size")
        self.max_positions = (
            rope.max_positions
            if rope
            else config.size("max_position_embeddings", default_positions)
        )
        head = embedding if config.flag("tie_word_embeddings", tied_by_default) else "lm_head"
        self._embedding = weights.table(f"{embedding}.weight", self.vocab_size, hidden)
        self._head = weights.table(f"{head}.weight", self.vocab_size, hidden)
        self._entry, self._blocks, self._norm, self._rope = entry, blocks, norm, rope
        self._embedding_scale, self._logits_scale = embedding_scale, logits_scale

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles = self._rope.angles(ops, step.positions) if self._rope else None
        hidden = ops.embed(
            step.tokens, self._embedding, self._embedding_scale, step.image_cache, step.image_rows
        )
        current = Pass(step, hidden, angles)
        if self._entry:
            hidden = self._entry(ops, current)
        for block in self._blocks:
            # Once the last mixer has seen them, the other rows have no further use.
            rows = step.output_rows if block is self._blocks[-1] else None
            hidden = block(ops, hidden, current, rows)
        return self._norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return ops.linear(hidden, self._head, scale=self._logits_scale)
