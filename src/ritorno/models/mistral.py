"""Mistral: Llama with a sliding window on every layer."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.decoder import DenseDecoder, head_layout, sliding_window


def build(config: ModelConfig, weights: Weights) -> DenseDecoder:
    windows = [sliding_window(config)] * config.size("num_hidden_layers")
    return DenseDecoder(config, weights, AttentionSpec(*head_layout(config)), windows)
