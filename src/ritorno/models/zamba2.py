"""Zamba2: Mamba layers, some of which first consult one of a few shared transformer blocks."""

import functools
import math

from ritorno.backends.buffers import Buffer
from ritorno.backends.ops import Ops
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Block, Decoder
from ritorno.layers.mamba import Mamba, MambaSpec
from ritorno.layers.mlp import hidden_activation
from ritorno.layers.projection import Projection, RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import Pass

_LONG_CONTEXT_POSITIONS = 16384


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    if config.flag("add_bias_linear"):
        raise CheckpointError("add_bias_linear is not supported")
    positions = config.size("max_position_embeddings", 4096)
    config = config.replace(
        max_position_embeddings=_LONG_CONTEXT_POSITIONS
        if config.flag("use_long_context")
        else positions
    )
    weights, hidden = blueprint.weights, config.size("hidden_size")
    mamba, attention = _mamba_spec(config), _attention_spec(config)
    types = config.layer_types("layers_block_type", ("linear_attention", "hybrid"))
    hybrids = [layer for layer, kind in enumerate(types) if kind == "hybrid"]

    blocks = []
    for layer in range(len(types)):
        name, prelude = f"model.layers.{layer}", None
        if layer in hybrids:
            use = hybrids.index(layer)
            # On disk, a shared block and all its adapters are under the first layer that uses it.
            owner = hybrids[use % config.size("num_mem_blocks", 1)]
            shared = f"model.layers.{owner}.shared_transformer"
            prelude = _SharedBlockUse(blueprint, config, attention, name, shared, use)
            name += ".mamba_decoder"
        norm = _norm(weights, f"{name}.input_layernorm", hidden, config)
        blocks.append(Block(norm, Mamba(blueprint, f"{name}.mamba", mamba), prelude=prelude))
    rope = Rope(weights, config, attention.head_size) if config.flag("use_mem_rope") else None
    norm = _norm(weights, "model.final_layernorm", hidden, config)
    return Decoder(config, weights, blocks, norm, rope, tied_by_default=True)


def _norm(weights: Weights, name: str, size: int, config: ModelConfig) -> RmsNorm:
    return RmsNorm(weights, name, size, config.positive("rms_norm_eps", 1e-5))


def _mamba_spec(config: ModelConfig) -> MambaSpec:
    hidden = config.size("hidden_size")
    return MambaSpec(
        hidden=hidden,
        inner=hidden * config.size("mamba_expand", 2),
        heads=config.size("n_mamba_heads", 8),
        groups=config.size("mamba_ngroups", 1),
        state_size=config.size("mamba_d_state", 64),
        taps=config.size("mamba_d_conv", 4),
        conv_bias=True,
        projection_bias=False,
        norm_epsilon=1e-5,
        step_limits=(config.get("time_step_min", float, 1e-3), math.inf),
    )


def _attention_spec(config: ModelConfig) -> AttentionSpec:
    heads = config.size("num_attention_heads")
    size = 2 * config.size("hidden_size") // heads
    kv_heads = config.size("num_key_value_heads", heads)
    return AttentionSpec(heads, kv_heads, size, scale=math.sqrt(2 / max(size, 1)))


class _Adapters:
    """Low-rank corrections to the parts of a fused projection, side by side."""

    def __init__(self, weights: Weights, outputs: dict[str, int], inputs: int, rank: int) -> None:
        self._ranks = [rank] * len(outputs)
        self._down = Projection(weights, {f"{name}.0": rank for name in outputs}, inputs)
        self._ups = [
            Projection(weights, {f"{name}.1": size}, rank) for name, size in outputs.items()
        ]

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        parts = zip(self._ups, self._down(ops, source).split_columns(*self._ranks), strict=True)
        return functools.reduce(ops.concatenate, [up(ops, part) for up, part in parts])


class _SharedBlockUse:
    """Each use has its own adapters, output projection and KV cache."""

    def __init__(
        self,
        blueprint: Blueprint,
        config: ModelConfig,
        spec: AttentionSpec,
        layer: str,
        shared: str,
        use: int,
    ) -> None:
        weights, hidden = blueprint.weights, config.size("hidden_size")
        inner, rank = config.size("intermediate_size", 4 * hidden), config.size("adapter_rank", 128)
        attention, mlp = f"{shared}.self_attn", f"{shared}.feed_forward"
        self._attention_norm = _norm(weights, f"{shared}.input_layernorm", 2 * hidden, config)
        self._attention = Attention(blueprint, attention, hidden, spec, inputs=2 * hidden)
        self._attention_adapters = None
        if config.flag("use_shared_attention_adapter"):
            parts = {
                f"{attention}.linear_{part}_adapter_list.{use}": size
                for part, size in zip("qkv", spec.widths, strict=True)
            }
            self._attention_adapters = _Adapters(weights, parts, 2 * hidden, rank)
        self._mlp_norm = _norm(weights, f"{shared}.pre_ff_layernorm", hidden, config)
        self._activation = hidden_activation(config, "gelu")
        self._up = weights.matrix({f"{mlp}.gate_up_proj.weight": 2 * inner}, hidden, gated=True)
        halves = {f"{mlp}.gate_up_proj_adapter_list.{use}": 2 * inner}
        self._up_adapter = _Adapters(weights, halves, hidden, rank)
        self._down = Projection(weights, {f"{mlp}.down_proj": hidden}, inner)
        self._output = Projection(weights, {f"{layer}.linear": hidden}, hidden)

    def __call__(self, ops: Ops, hidden: Buffer, current: Pass) -> Buffer:
        source = self._attention_norm(ops, ops.concatenate(hidden, current.embeddings))
        correction = self._attention_adapters(ops, source) if self._attention_adapters else None
        projected = ops.linear(source, self._attention.qkv.weight, correction)
        attended = self._attention.output(ops, self._attention.attend(ops, projected, current))
        source = self._mlp_norm(ops, attended)
        inner = ops.linear(
            source, self._up, self._up_adapter(ops, source), activation=self._activation
        )
        return self._output(ops, self._down(ops, inner), residual=hidden)
