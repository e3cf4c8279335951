"""A decoder with attention in every layer, and Llama's names for its weights and settings."""

from collections.abc import Callable, Sequence

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Block, Decoder, FeedForward, Mixer
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.projection import RmsNorm
from ritorno.layers.rope import Rope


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


def hidden_norm(weights: Weights, name: str, config: ModelConfig) -> RmsNorm:
    return RmsNorm(weights, name, config.size("hidden_size"), norm_epsilon(config))


def two_part_block(
    weights: Weights,
    name: str,
    config: ModelConfig,
    mixer: Mixer,
    feed_forward: FeedForward,
    residual_scale: float = 1,
) -> Block:
    first = hidden_norm(weights, f"{name}.input_layernorm", config)
    second = hidden_norm(weights, f"{name}.post_attention_layernorm", config)
    return Block(first, mixer, (second, feed_forward), residual_scale)


def transformer(
    config: ModelConfig,
    blueprint: Blueprint,
    attention: AttentionSpec,
    windows: Sequence[int | None],
    feed_forward: Callable[[int, str], FeedForward] | None = None,
    *,
    prefix: str = "model",
    rope_sections: Sequence[int] = (),
) -> Decoder:
    """`windows` has each layer's sliding window. `feed_forward` takes a layer's number and the name
    of its MLP, and by default makes a gated one with no bias."""
    weights, hidden = blueprint.weights, config.size("hidden_size")
    rope = Rope(weights, config, attention.head_size, rope_sections)
    blocks = []
    for layer, window in enumerate(windows):
        name = f"{prefix}.layers.{layer}"
        mixer = Attention(blueprint, f"{name}.self_attn", hidden, attention, window)
        mlp = (
            feed_forward(layer, f"{name}.mlp")
            if feed_forward
            else gated_mlp(weights, f"{name}.mlp", config)
        )
        blocks.append(two_part_block(weights, name, config, mixer, mlp))
    norm = hidden_norm(weights, f"{prefix}.norm", config)
    return Decoder(config, weights, blocks, norm, rope, embedding=f"{prefix}.embed_tokens")
