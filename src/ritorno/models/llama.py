"""Llama 2 and 3, SmolLM2 and their kin."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.decoder import DenseDecoder, head_layout


def build(config: ModelConfig, weights: Weights) -> DenseDecoder:
    bias = config.flag("attention_bias")
    attention = AttentionSpec(*head_layout(config), qkv_bias=bias, output_bias=bias)
    windows = [None] * config.size("num_hidden_layers")
    return DenseDecoder(config, weights, attention, windows, mlp_bias=config.flag("mlp_bias"))
