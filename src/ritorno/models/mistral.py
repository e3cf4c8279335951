"""Mistral: Llama with a sliding window on every layer."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder
from ritorno.layers.transformer import head_layout, sliding_window, transformer


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    windows = [sliding_window(config)] * config.size("num_hidden_layers")
    return transformer(config, blueprint, AttentionSpec(*head_layout(config)), windows)
