"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window on the later layers if asked."""

from typing import Literal

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.decoder import DenseDecoder, head_layout, sliding_window

_LayerType = Literal["full_attention", "attention", "sliding_attention"]


def build(config: ModelConfig, weights: Weights) -> DenseDecoder:
    attention = AttentionSpec(*head_layout(config), qkv_bias=True)
    return DenseDecoder(config, weights, attention, layer_windows(config))


def layer_windows(config: ModelConfig) -> list[int | None]:
    layers = config.size("num_hidden_layers")
    window = sliding_window(config) if config.flag("use_sliding_window") else None
    if not config.has("layer_types"):
        first_sliding = config.get("max_window_layers", int, 28)
        return [window if layer >= first_sliding else None for layer in range(layers)]
    types = config.get("layer_types", list[_LayerType])
    if len(types) < layers:
        raise CheckpointError(f"layer_types has {len(types)} entries for {layers} layers")
    return [window if kind == "sliding_attention" else None for kind in types[:layers]]
