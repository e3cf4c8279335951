"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder
from ritorno.layers.transformer import head_layout, norm_epsilon, transformer
from ritorno.models.qwen2 import layer_windows


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    return transformer(config, blueprint, normed_attention(config, 128), layer_windows(config))


def normed_attention(config: ModelConfig, default_head_size: int | None = None) -> AttentionSpec:
    bias = config.flag("attention_bias")
    return AttentionSpec(
        *head_layout(config, default_head_size),
        qkv_bias=bias,
        output_bias=bias,
        head_norm_epsilon=norm_epsilon(config),
    )
