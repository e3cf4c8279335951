"""What the families share whose tokens see their whole text, and that keep no cache."""

from ritorno.checkpoint.model_config import Config, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, Matrix
from ritorno.ir.ops import Ops
from ritorno.ir.ops.segment_attention import Distances
from ritorno.layers.configs import Layers
from ritorno.layers.language_model import Model
from ritorno.layers.linear import Linear
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.vision import require_heads


class EncoderConfig(Config):
    vocab_size: Size
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size)


class TextEncoder(Model):
    is_bidirectional = has_position_table = True

    def __init__(self, config: EncoderConfig, weights: Weights, embedding: str) -> None:
        self.hidden_size, self.max_positions = config.hidden_size, config.max_position_embeddings
        self.vocab_size = self.saved_vocab_size = config.vocab_size
        self._heads = config.num_attention_heads
        table = Tensor(f"{embedding}.weight", (config.vocab_size, config.hidden_size))
        with weights.at_least_8_bits():
            spec = MatrixSpec((table,), is_table=True, is_embedding=True)
            self._embedding: Matrix = weights.matrix(spec)

    def attend(
        self,
        ops: Ops,
        qkv: Linear,
        source: Buffer,
        step: StepInputs,
        distances: Distances,
        angles: Buffer | None = None,
    ) -> Buffer:
        assert step.text_offsets
        return ops.segment_attention(
            qkv(ops, source), angles, step.text_offsets, self._heads, qkv.weight.dtype, distances
        )
