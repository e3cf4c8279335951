"""A trained drafter's embedding and LM head, either of which may be the target's."""

from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer, Matrix
from ritorno.ir.ops import Ops
from ritorno.models.dense.llama import LlamaCloneConfig
from ritorno.models.drafters.target import Target


class DrafterConfig(LlamaCloneConfig):
    vocab_size: Count = 0
    """It is the target's, if it is given."""
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    attention_bias: bool = False
    logit_scale: Positive = 1

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return super().respell(flattened(given))


def flattened(given: ModelConfig) -> ModelConfig:
    """The speculators library nests the layers' settings, and others nest the method's."""
    layers = given.section("transformer_layer_config", is_optional=True).values
    own = [given.section(f"{name}_config", is_optional=True).values for name in ("eagle", "dflash")]
    return ModelConfig({**layers, **given.values, **own[0], **own[1]}, given.file_name)


class DraftVocabulary:
    """The head may cover only the commoner tokens. `d2t` then has each row's distance from its
    token."""

    def __init__(self, config: DrafterConfig, weights: Weights, target: Target) -> None:
        model, hidden = target.model, config.hidden_size
        target.require_size(config.target_hidden_size or hidden)
        if config.vocab_size not in (0, model.vocab_size):
            raise CheckpointError(
                f"its vocabulary has {config.vocab_size:,} tokens, and the model's "
                f"{model.vocab_size:,}"
            )
        self.rows = rows = config.draft_vocab_size or model.vocab_size
        config.require(rows <= model.vocab_size, "draft_vocab_size", "the vocabulary is smaller")

        def table(name: str, rows: int, targets: Matrix, is_embedding: bool) -> Matrix:
            tensor = Tensor(f"{name}.weight", (rows, hidden))
            if not weights.has(tensor.name) and tensor.shape == (
                model.vocab_size,
                model.hidden_size,
            ):
                return targets
            with weights.at_least_8_bits():
                return weights.matrix(
                    MatrixSpec((tensor,), is_table=True, is_embedding=is_embedding)
                )

        self.embedding = table("embed_tokens", model.vocab_size, model.embedding, True)
        self.lm_head = table("lm_head", rows, model.lm_head, False)
        self._scale, self._size = config.logit_scale, model.vocab_size
        distances = weights.integers("d2t", rows) if weights.has("d2t") else [0] * rows
        tokens = [row + distance for row, distance in enumerate(distances)]
        self._tokens = weights.indices(tokens) if rows < self._size else None
        if self._tokens and len({one for one in tokens if 0 <= one < self._size}) < rows:
            raise CheckpointError("the tensor d2t names a token twice, or one that does not exist")

    def scores(self, ops: Ops, hidden: Buffer, head: Matrix | None = None) -> Buffer:
        """Give a logit for each row of the head, or of another matrix with the same rows."""
        return ops.scale(ops.linear(hidden, head or self.lm_head), self._scale)

    def spread(self, ops: Ops, scores: Buffer) -> Buffer:
        return ops.spread(scores, self._tokens, self._size) if self._tokens else scores
