"""Mamba-2: nothing but Mamba layers, so no KV cache and no positions."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Block, Decoder
from ritorno.layers.mamba import Mamba, MambaSpec, require_silu, step_limits
from ritorno.layers.projection import RmsNorm

_DEFAULT_POSITIONS = 2**20  # The model has no limit of its own.


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    require_silu(config)
    weights, hidden = blueprint.weights, config.size("hidden_size")
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    spec = MambaSpec(
        hidden=hidden,
        inner=hidden * config.size("expand", 2),
        heads=config.size("num_heads", 128),
        groups=config.size("n_groups", 8),
        state_size=config.size("state_size", 128),
        taps=config.size("conv_kernel", 4),
        conv_bias=config.flag("use_conv_bias", True),
        projection_bias=config.flag("use_bias"),
        norm_epsilon=epsilon,
        step_limits=step_limits(config),
    )
    blocks = [
        Block(
            RmsNorm(weights, f"backbone.layers.{layer}.norm", hidden, epsilon),
            Mamba(blueprint, f"backbone.layers.{layer}.mixer", spec),
        )
        for layer in range(config.size("num_hidden_layers"))
    ]
    # Checkpoints from the original implementation have the singular.
    plural = "" if weights.has("backbone.embedding.weight") else "s"
    return Decoder(
        config,
        weights,
        blocks,
        RmsNorm(weights, "backbone.norm_f", hidden, epsilon),
        rope=None,
        embedding=f"backbone.embedding{plural}",
        default_positions=_DEFAULT_POSITIONS,
    )
