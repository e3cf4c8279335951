"""Qwen3 with experts in place of some or all of its MLPs."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder, FeedForward
from ritorno.layers.experts import Experts, ExpertsSpec, listed_experts
from ritorno.layers.mlp import gated_mlp, hidden_activation
from ritorno.layers.transformer import transformer
from ritorno.models.qwen2 import optional_window
from ritorno.models.qwen3 import normed_attention


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    weights, hidden = blueprint.weights, config.size("hidden_size")
    count = config.count("num_experts", config.count("num_local_experts", 128))
    dense_layers = config.get("mlp_only_layers", list[int], [])
    sparse_step = config.size("decoder_sparse_step", 1)

    def feed_forward(layer: int, name: str) -> FeedForward:
        if not count or layer in dense_layers or (layer + 1) % sparse_step:
            return gated_mlp(weights, name, config)
        spec = ExpertsSpec(
            count=count,
            choices=config.size("num_experts_per_tok", 8),
            hidden=hidden,
            inner=config.size("moe_intermediate_size"),
            activation=hidden_activation(config),
            renormalize=config.flag("norm_topk_prob"),
        )
        router = weights.unquantized(f"{name}.gate.weight", count, hidden)
        return Experts(spec, router, *listed_experts(weights, f"{name}.experts", spec))

    windows = [optional_window(config)] * config.size("num_hidden_layers")
    return transformer(config, blueprint, normed_attention(config), windows, feed_forward)
