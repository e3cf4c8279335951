"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window on the later layers if asked."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder
from ritorno.layers.transformer import head_layout, sliding_window, transformer


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    attention = AttentionSpec(*head_layout(config), qkv_bias=True)
    return transformer(config, blueprint, attention, layer_windows(config))


def optional_window(config: ModelConfig) -> int | None:
    return sliding_window(config) if config.flag("use_sliding_window") else None


def layer_windows(config: ModelConfig) -> list[int | None]:
    window = optional_window(config)
    if not config.has("layer_types"):
        first_sliding = config.get("max_window_layers", int, 28)
        layers = range(config.size("num_hidden_layers"))
        return [window if layer >= first_sliding else None for layer in layers]
    types = config.layer_types("layer_types", ("full_attention", "sliding_attention"))
    return [window if kind == "sliding_attention" else None for kind in types]
