"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.decoder import DenseDecoder, head_layout, norm_epsilon
from ritorno.models.qwen2 import layer_windows


def build(config: ModelConfig, weights: Weights) -> DenseDecoder:
    bias = config.flag("attention_bias")
    attention = AttentionSpec(
        *head_layout(config, default_size=128),
        qkv_bias=bias,
        output_bias=bias,
        head_norm_epsilon=norm_epsilon(config),
    )
    return DenseDecoder(config, weights, attention, layer_windows(config))
