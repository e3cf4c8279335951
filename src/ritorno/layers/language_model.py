"""What the runner needs of a model, with the two ends that every language model has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from ritorno.checkpoint.adapter_sites import EMBEDDING, HEAD, AdapterSite
from ritorno.checkpoint.pooling import Dense
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, Matrix
from ritorno.ir.ops import Ops
from ritorno.layers.audio import AudioEncoder
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import DecoderConfig
from ritorno.layers.linear import Layer, Linear, dense_layer
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.vision import VisionEncoder

DecoderLayer = Callable[[Ops, Buffer, StepInputs, Buffer | None], Buffer]
"""It takes the hidden states, and last the rotary angles."""


class Model(ABC):
    hidden_size: int
    vocab_size: int
    saved_vocab_size: int
    max_positions: int
    has_position_table = False
    """With one, no context can be longer than `max_positions`."""
    position_axes = 1
    is_bidirectional = False
    token_types = 0
    encoder: VisionEncoder | None = None
    audio_encoder: AudioEncoder | None = None
    first_timestamp = 0
    """For a speech model: the tokens from this one on are times."""
    media_stand_in: int | None = None
    """The token that a media item's positions count as, if it is not the prompt's own."""

    @property
    def embeds_media(self) -> bool:
        """Whether an encoder's outputs take the places of tokens."""
        audio = self.audio_encoder
        return bool(self.encoder or (audio and not audio.shape.is_one_token))

    @abstractmethod
    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        """Compute every token's final hidden state. A pass drops the rows that nobody reads."""

    def classifier(self, weights: Weights, labels: int, of_tokens: bool) -> list[Layer]:
        """The layers from a pooled state, or from a token's, to the labels' logits."""
        name = "score" if weights.has("score.weight") else "classifier"
        last = Dense(name, self.hidden_size, labels, weights.has(f"{name}.bias"))
        return [dense_layer(weights, last)]


class LanguageModel(Model):
    _embedding_site: AdapterSite | None = None
    _head_site: AdapterSite | None = None

    def __init__(
        self,
        config: DecoderConfig,
        blueprint: Blueprint,
        embedding: str,
        rope: Rope | None,
        head_name: str = "lm_head",
    ) -> None:
        self.hidden_size, self.saved_vocab_size = config.hidden_size, config.vocab_size
        self.vocab_size = blueprint.vocab_size or config.vocab_size
        self.max_positions = rope.max_positions if rope else config.max_position_embeddings
        self.position_axes = rope.axes if rope else 1
        self._rope, weights = rope, blueprint.weights
        table, head = self._table(embedding), self._table(head_name)
        # A fine-tune may say that they are tied, and still have trained a head of its own.
        if config.tie_word_embeddings and not weights.differ(table, head):
            head = table
        self.head_tensor = head
        head = head if blueprint.needs_logits else table
        with weights.at_least_8_bits():
            self.embedding = weights.matrix(MatrixSpec((table,), is_table=True, is_embedding=True))
            self.lm_head = weights.matrix(MatrixSpec((head,), is_table=True))
        self._embedding_site = weights.table_site(EMBEDDING, table)
        self._head_site = weights.table_site(HEAD, head) if blueprint.needs_logits else None

    def serve(self, target: Model, embedding: Matrix, rope: Rope | None) -> None:
        """Take the place of `__init__`, in a drafter that has its target's tokens."""
        self.vocab_size = self.saved_vocab_size = target.vocab_size
        self.hidden_size, self.embedding, self._rope = embedding.inputs, embedding, rope
        self.max_positions = target.max_positions

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return Linear(self.lm_head, site=self._head_site)(ops, hidden)

    def angles(self, ops: Ops, step: StepInputs) -> Buffer | None:
        return self._rope.angles(ops, step) if self._rope else None

    def embed(self, ops: Ops, step: StepInputs, scale: float = 1) -> Buffer:
        """A media item's tokens take the encoder's outputs, which are not scaled."""
        hidden = ops.embed(step.tokens, self.embedding)
        if (site := self._embedding_site) and site.applies(ops, hidden):
            hidden = ops.add_low_rank(hidden, step.tokens, site.slots)
        hidden = ops.scale(hidden, scale)
        if not step.media:
            return hidden
        cache, rows = step.media
        outputs, _ = cache.split_columns(self.hidden_size, cache.columns - self.hidden_size)
        return ops.gather(outputs, rows, otherwise=hidden)

    def _table(self, name: str) -> Tensor:
        saved = self.saved_vocab_size
        table = Tensor(f"{name}.weight", (saved, self.hidden_size))
        if self.vocab_size < saved:
            return replace(table, kept=range(self.vocab_size), period=saved)
        return replace(table, padding=(self.vocab_size - saved, 0))
