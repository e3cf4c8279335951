"""Llama 2 and 3, SmolLM2 and their kin."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder
from ritorno.layers.mlp import Mlp, gated_mlp
from ritorno.layers.transformer import head_layout, transformer


def build(config: ModelConfig, blueprint: Blueprint, prefix: str = "model") -> Decoder:
    def mlp(layer: int, name: str) -> Mlp:
        return gated_mlp(blueprint.weights, name, config, config.flag("mlp_bias"))

    bias = config.flag("attention_bias")
    attention = AttentionSpec(*head_layout(config), qkv_bias=bias, output_bias=bias)
    windows = [None] * config.size("num_hidden_layers")
    return transformer(config, blueprint, attention, windows, mlp, prefix=prefix)
