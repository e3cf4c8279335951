"""Granite 4.0-H: Mamba or attention in each layer, then a shared MLP and perhaps experts."""

import math

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, Positive, Size
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import AttentionConfig, ExpertCount, Silu, Taps
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import linear
from ritorno.layers.mamba import Mamba, MambaSpec
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense import granite
from ritorno.models.family import Family
from ritorno.models.hybrid import mamba2


class GraniteHybridConfig(AttentionConfig):
    hidden_act: Silu = "silu"
    layer_types: tuple[str, ...] | None = None
    position_embedding_type: str = "nope"
    attention_bias: bool = False
    attention_multiplier: Positive = 1
    embedding_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1
    shared_intermediate_size: Size = 1024
    intermediate_size: Count = 11008
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2
    mamba_expand: Size = 2
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] = (0, math.inf)

    @property
    def kinds(self) -> list[str]:
        if self.layer_types is None:
            return ["linear_attention"] * self.num_hidden_layers
        return self.layer_kinds("layer_types", ("linear_attention", "full_attention"))

    @property
    def mamba(self) -> MambaSpec:
        return MambaSpec(
            hidden=self.hidden_size,
            inner=self.hidden_size * self.mamba_expand,
            heads=self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            conv_bias=self.mamba_conv_bias,
            projection_bias=self.mamba_proj_bias,
            norm_epsilon=self.rms_norm_eps,
            dt_limits=self.time_step_limit,
        )

    def check(self) -> None:
        super().check()
        self.require_top_k("num_experts_per_tok", self.num_local_experts)
        if self.num_local_experts:
            self.require(self.intermediate_size, "intermediate_size", "the experts need a width")
        if "linear_attention" in self.kinds:
            self.mamba.check(self, "mamba_n_heads", "mamba_n_groups", "mamba_d_state")


class _Layer:
    def __init__(
        self, config: GraniteHybridConfig, blueprint: Blueprint, name: str, kind: str
    ) -> None:
        weights, hidden, epsilon = blueprint.weights, config.hidden_size, config.rms_norm_eps
        self._scale = config.residual_multiplier
        self._mixer_norm = RmsNorm(weights, f"{name}.input_layernorm", hidden, epsilon)
        self._mixer: Attention | Mamba
        if kind == "full_attention":
            bias, scale = config.attention_bias, config.attention_multiplier
            spec = AttentionSpec(*config.heads, qkv_bias=bias, output_bias=bias, scale=scale)
            self._mixer = Attention(blueprint, f"{name}.self_attn", hidden, spec)
        else:
            self._mixer = Mamba(blueprint, f"{name}.mamba", config.mamba)
        self._mlp_norm = RmsNorm(weights, f"{name}.post_attention_layernorm", hidden, epsilon)
        inner = config.shared_intermediate_size
        self._shared_mlp = Mlp(
            linear(weights, {f"{name}.shared_mlp.input_linear": 2 * inner}, hidden, gated=True),
            config.activation,
            linear(weights, {f"{name}.shared_mlp.output_linear": hidden}, inner),
        )
        self._experts = None
        if count := config.num_local_experts:
            experts = ExpertsSpec(count, hidden, config.intermediate_size, config.activation)
            routing = RouterSpec(config.num_experts_per_tok)
            self._experts = Experts(weights, f"{name}.block_sparse_moe", experts, routing)

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        mixed = self._mixer(ops, self._mixer_norm(ops, hidden), step, angles)
        hidden = ops.add(hidden, ops.scale(mixed, self._scale))
        normed = self._mlp_norm(ops, hidden)
        hidden = ops.add(hidden, ops.scale(self._shared_mlp(ops, normed), self._scale))
        if self._experts:
            hidden = ops.add(hidden, ops.scale(self._experts(ops, normed), self._scale))
        return hidden


class GraniteHybrid(LanguageModel):
    def __init__(self, config: GraniteHybridConfig, blueprint: Blueprint) -> None:
        weights, self._config = blueprint.weights, config
        rope = Rope(blueprint, config) if config.position_embedding_type == "rope" else None
        super().__init__(config, blueprint, "model.embed_tokens", rope)
        self._layers = [
            _Layer(config, blueprint, f"model.layers.{layer}", kind)
            for layer, kind in enumerate(config.kinds)
        ]
        self._norm = RmsNorm(weights, "model.norm", config.hidden_size, config.rms_norm_eps)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles = self.angles(ops, step)
        hidden = self.embed(ops, step, self._config.embedding_multiplier)
        for layer in self._layers:
            hidden = step.tap(layer(ops, hidden, step, angles))
        return self._norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return ops.scale(super().logits(ops, hidden), 1 / self._config.logits_scaling)


_RENAMES = [
    ("moe.gate.weight", "moe.router.layer.weight"),
    ("moe.gate.weight", "moe.router.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
]
FAMILY = Family(GraniteHybridConfig, GraniteHybrid, renames=_RENAMES)


def _gguf_settings(header: Header) -> Settings:
    mamba, turns = mamba2.gguf_settings(header), header.keys.flag("rope.scaling.finetuned", True)
    keys = {"expand": "expand", "n_heads": "num_heads", "n_groups": "n_groups"}
    keys |= {"d_state": "state_size", "d_conv": "conv_kernel", "conv_bias": "use_conv_bias"}
    return granite.gguf_settings(header) | {
        **{f"mamba_{key}": mamba.get(other) for key, other in keys.items()},
        "layer_types": header.kinds("linear_attention"),
        "position_embedding_type": "rope" if turns else "nope",
        "num_local_experts": header.get("expert_count", Count, 0),
        "shared_intermediate_size": header.size("expert_shared_feed_forward_length"),
    }


GGUF = Architecture("granitemoehybrid", _gguf_settings, pairs_neighbours=True)
