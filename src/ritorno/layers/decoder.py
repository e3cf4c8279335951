"""The pre-norm decoder stack that the dense families share."""

from collections.abc import Sequence

from ritorno.backends.buffers import Buffer, KVCache
from ritorno.backends.ops import Ops
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.mlp import GatedMlp
from ritorno.layers.projection import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs


def norm_epsilon(config: ModelConfig) -> float:
    return config.positive("rms_norm_eps", 1e-6)


def head_layout(config: ModelConfig, default_size: int | None = None) -> tuple[int, int, int]:
    """Query heads, KV heads and the size of a head."""
    heads = config.size("num_attention_heads")
    size = config.size("head_dim", default_size or config.size("hidden_size") // heads)
    return heads, config.size("num_key_value_heads", heads), size


def sliding_window(config: ModelConfig) -> int | None:
    """Null means no window, but an absent key means the default one."""
    if config.values.get("sliding_window", ...) is None:
        return None
    return config.size("sliding_window", 4096)


class _Block:
    def __init__(
        self,
        weights: Weights,
        name: str,
        config: ModelConfig,
        attention: AttentionSpec,
        window: int | None,
        mlp_bias: bool,
    ) -> None:
        hidden, epsilon = config.size("hidden_size"), norm_epsilon(config)
        inner = config.size("intermediate_size")
        self.attention_norm = RmsNorm(weights, f"{name}.input_layernorm", hidden, epsilon)
        self.attention = Attention(weights, f"{name}.self_attn", hidden, attention, window)
        self.mlp_norm = RmsNorm(weights, f"{name}.post_attention_layernorm", hidden, epsilon)
        self.mlp = GatedMlp(weights, f"{name}.mlp", hidden, inner, mlp_bias)


class DenseDecoder:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        attention: AttentionSpec,
        windows: Sequence[int | None],
        mlp_bias: bool = False,
    ) -> None:
        """`windows` has each layer's sliding window."""
        if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise CheckpointError(f"hidden_act {activation!r} is not supported, only silu")
        hidden = config.size("hidden_size")
        self.vocab_size = config.size("vocab_size")
        self._rope = Rope(weights, config, attention.head_size)
        self._embedding = weights.matrix({"model.embed_tokens.weight": self.vocab_size}, hidden)
        self._blocks = [
            _Block(weights, f"model.layers.{index}", config, attention, window, mlp_bias)
            for index, window in enumerate(windows)
        ]
        self._norm = RmsNorm(weights, "model.norm", hidden, norm_epsilon(config))
        self._head = self._embedding
        if not config.flag("tie_word_embeddings"):
            self._head = weights.matrix({"lm_head.weight": self.vocab_size}, hidden)
        self.max_positions = self._rope.max_positions
        self.cache_shapes = [block.attention.cache_shape for block in self._blocks]

    def forward(self, ops: Ops, step: StepInputs, caches: Sequence[KVCache]) -> Buffer:
        angles = self._rope.angles(ops, step.positions)
        hidden = ops.embed(step.tokens, self._embedding)
        for block, cache in zip(self._blocks, caches, strict=True):
            normed = block.attention_norm(ops, hidden)
            attended = block.attention.attend(ops, normed, angles, step, cache)
            if block is self._blocks[-1]:
                # The last keys and values are cached, so the other rows have no further use.
                attended = ops.gather(attended, step.output_rows)
                hidden = ops.gather(hidden, step.output_rows)
            hidden = block.attention.output(ops, attended, residual=hidden)
            hidden = block.mlp(ops, block.mlp_norm(ops, hidden), residual=hidden)
        return self._norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return ops.linear(hidden, self._head)
