"""ERNIE 4.5 with experts, and the MTP head that its checkpoints may carry."""

from dataclasses import replace

from ritorno.backends.buffers import Buffer, DType
from ritorno.backends.ops import Ops
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder, FeedForward
from ritorno.layers.experts import Experts, ExpertsSpec, listed_experts
from ritorno.layers.mlp import gated_mlp, hidden_activation
from ritorno.layers.projection import Projection
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import Pass
from ritorno.layers.transformer import head_layout, hidden_norm, transformer, two_part_block

_DEFAULTS = {
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 4,
}


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    return transformer(
        config,
        blueprint,
        _attention(config),
        [None] * config.size("num_hidden_layers"),
        lambda layer, name: _feed_forward(blueprint.weights, name, config, layer),
    )


def build_mtp_head(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    """At each position it reads that token and the hidden state before it, so it starts at 1. It
    shares the model's embeddings, final norm and LM head."""
    if not config.count("num_nextn_predict_layers", config.count("num_mtp_layers", 0)):
        raise CheckpointError(
            "the method mtp needs an MTP head, and config.json has no num_nextn_predict_layers"
        )
    config = config.with_defaults(**_DEFAULTS)
    weights, hidden, name = blueprint.weights, config.size("hidden_size"), "model.mtp_block.0"
    token_norm = hidden_norm(weights, "model.mtp_emb_norm.0", config)
    state_norm = hidden_norm(weights, "model.mtp_hidden_norm.0", config)
    projection = Projection(weights, {"model.mtp_linear_proj.0": hidden}, 2 * hidden)

    def entry(ops: Ops, current: Pass) -> Buffer:
        previous = current.step.previous_hidden
        assert previous
        return projection(
            ops, ops.concatenate(token_norm(ops, current.embeddings), state_norm(ops, previous))
        )

    spec = replace(_attention(config), skipped_keys=1)
    attention = Attention(blueprint, f"{name}.self_attn", hidden, spec)
    block = two_part_block(
        weights, name, config, attention, _feed_forward(weights, f"{name}.mlp", config, 0)
    )
    norm, rope = hidden_norm(weights, "model.norm", config), Rope(weights, config, spec.head_size)
    return Decoder(config, weights, [block], norm, rope, entry=entry)


def _attention(config: ModelConfig) -> AttentionSpec:
    if config.flag("use_bias"):
        raise CheckpointError("use_bias is not supported")
    return AttentionSpec(*head_layout(config), interleaved=True)


def _feed_forward(weights: Weights, name: str, config: ModelConfig, layer: int) -> FeedForward:
    first, last = (
        config.count("moe_layer_start_index", 1),
        config.get("moe_layer_end_index", int, -1),
    )
    if layer < first or 0 <= last < layer or (layer + 1) % config.size("moe_layer_interval", 1):
        return gated_mlp(weights, name, config)
    spec = ExpertsSpec(
        count=config.size("moe_num_experts", 64),
        choices=config.size("moe_k", 6),
        hidden=config.size("hidden_size"),
        inner=config.size("moe_intermediate_size"),
        activation=hidden_activation(config),
        renormalize=True,
        least_share=config.positive("moe_norm_min", 1e-12),
    )
    shared_inner = spec.inner * config.count("moe_num_shared_experts", 2)
    bias = "moe_statics.e_score_correction_bias"
    owner = f"{name}.gate" if weights.has(f"{name}.gate.{bias}") else name
    return Experts(
        spec,
        weights.unquantized(f"{name}.gate.weight", spec.count, spec.hidden, DType.FLOAT32),
        *listed_experts(weights, f"{name}.experts", spec),
        shared=gated_mlp(weights, f"{name}.shared_experts", config, inner=shared_inner)
        if shared_inner
        else None,
        picking_bias=weights.row(f"{owner}.{bias}", spec.count),
    )
