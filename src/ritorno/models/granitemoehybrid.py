"""Granite 4.0-H: Mamba or attention in each layer, then a shared MLP and perhaps experts."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder, FeedForward, Mixer
from ritorno.layers.experts import Experts, ExpertsSpec, stacked_experts
from ritorno.layers.mamba import Mamba, MambaSpec, require_silu, step_limits
from ritorno.layers.mlp import Mlp, hidden_activation
from ritorno.layers.projection import Projection
from ritorno.layers.rope import Rope
from ritorno.layers.transformer import head_layout, hidden_norm, norm_epsilon, two_part_block


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    weights, hidden = blueprint.weights, config.size("hidden_size")
    bias, scale = config.flag("attention_bias"), config.positive("attention_multiplier", 1)
    attention = AttentionSpec(*head_layout(config), qkv_bias=bias, output_bias=bias, scale=scale)
    rotates = config.get("position_embedding_type", str, "nope") == "rope"
    residual_scale = config.positive("residual_multiplier", 1)
    types = config.layer_types("layer_types", ("linear_attention", "full_attention"), "mamba")

    blocks = []
    for layer, kind in enumerate(types):
        name = f"model.layers.{layer}"
        mixer: Mixer = (
            Attention(blueprint, f"{name}.self_attn", hidden, attention)
            if kind == "full_attention"
            else Mamba(blueprint, f"{name}.mamba", _mamba_spec(config))
        )
        feed_forward = _feed_forward(weights, name, config)
        blocks.append(two_part_block(weights, name, config, mixer, feed_forward, residual_scale))
    return Decoder(
        config,
        weights,
        blocks,
        hidden_norm(weights, "model.norm", config),
        Rope(weights, config, attention.head_size) if rotates else None,
        embedding_scale=config.positive("embedding_multiplier", 1),
        logits_scale=1 / config.positive("logits_scaling", 1),
    )


def _mamba_spec(config: ModelConfig) -> MambaSpec:
    require_silu(config)
    hidden = config.size("hidden_size")
    return MambaSpec(
        hidden=hidden,
        inner=hidden * config.size("mamba_expand", 2),
        heads=config.size("mamba_n_heads", 128),
        groups=config.size("mamba_n_groups", 1),
        state_size=config.size("mamba_d_state", 256),
        taps=config.size("mamba_d_conv", 4),
        conv_bias=config.flag("mamba_conv_bias", True),
        projection_bias=config.flag("mamba_proj_bias"),
        norm_epsilon=norm_epsilon(config),
        step_limits=step_limits(config),
    )


def _feed_forward(weights: Weights, layer: str, config: ModelConfig) -> FeedForward:
    hidden, inner = config.size("hidden_size"), config.size("shared_intermediate_size", 1024)
    activation = hidden_activation(config)
    halves = {f"{layer}.shared_mlp.input_linear": 2 * inner}
    shared = Mlp(
        Projection(weights, halves, hidden, gated=True, activation=activation),
        Projection(weights, {f"{layer}.shared_mlp.output_linear": hidden}, inner),
    )
    if not (count := config.count("num_local_experts", 8)):
        return shared

    choices, inner = config.size("num_experts_per_tok", 2), config.size("intermediate_size")
    spec = ExpertsSpec(count, choices, hidden, inner, activation, renormalize=True)
    name = f"{layer}.block_sparse_moe"
    router, up, down = "router.layer", "input_linear.weight", "output_linear.weight"
    if weights.has(f"{name}.experts.gate_up_proj"):
        router, up, down = "router", "experts.gate_up_proj", "experts.down_proj"
    return Experts(
        spec,
        weights.unquantized(f"{name}.{router}.weight", count, hidden),
        *stacked_experts(weights, f"{name}.{up}", f"{name}.{down}", spec),
        shared,
    )
