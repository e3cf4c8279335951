"""Nemotron-H: each layer is one mixer, which is Mamba, attention, an MLP or experts."""

import math
from dataclasses import replace

from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    AttentionConfig,
    ExpertCount,
    Silu,
    Taps,
    respelled,
)
from ritorno.layers.experts import ExpertMlps, ExpertsSpec, GroupedRouterConfig
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import linear
from ritorno.layers.mamba import Mamba, MambaSpec
from ritorno.layers.mlp import Mlp, plain_mlp
from ritorno.layers.mtp import MtpInput
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family

_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_MTP_KINDS = ["full_attention", "moe"]


class NemotronConfig(AttentionConfig, GroupedRouterConfig):
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    layers_block_type: tuple[str, ...]
    layer_norm_epsilon: Positive = 1e-5
    attention_bias: bool = False
    sliding_window: Size | None = None
    intermediate_size: Size = 21_504
    mlp_hidden_act: ActivationName = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    mamba_hidden_act: Silu = "silu"
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[float, float] = (0, math.inf)
    n_routed_experts: ExpertCount = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    num_nextn_predict_layers: Count = 0
    mtp_layers_block_type: tuple[str, ...] = tuple(_MTP_KINDS)

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(
            given,
            n_groups="mamba_n_groups",
            conv_kernel="mamba_d_conv",
            use_conv_bias="mamba_conv_bias",
            time_step_limit="mamba_dt_limit",
        )
        for prefix in ("", "mtp_"):
            key, pattern = f"{prefix}layers_block_type", f"{prefix}hybrid_override_pattern"
            if given.has(pattern) and not given.has(key):
                kinds = [_KINDS.get(letter, letter) for letter in given.get(pattern, str)]
                given = given.replace(**{key: kinds})
        layers = given.size("num_hidden_layers", len(given.get("layers_block_type", list[str])))
        return given.replace(num_hidden_layers=layers)

    @property
    def kinds(self) -> list[str]:
        return self.layer_kinds("layers_block_type", _KINDS.values())

    @property
    def mamba(self) -> MambaSpec:
        return MambaSpec(
            hidden=self.hidden_size,
            inner=self.mamba_num_heads * self.mamba_head_dim,
            heads=self.mamba_num_heads,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
            norm_epsilon=self.layer_norm_epsilon,
            dt_limits=self.time_step_limit,
        )

    def check(self) -> None:
        super().check()
        self.require(not self.attention_bias, "attention_bias", "attention has no biases")
        self.require(not self.sliding_window, "sliding_window", "attention has no window")
        self.mamba.check(self, "mamba_num_heads", "n_groups", "ssm_state_size")

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.layer_norm_epsilon)

    def mlp(self, weights: Weights, name: str, inner: int) -> Mlp:
        parts, activation = (
            (f"{name}.up_proj", f"{name}.down_proj"),
            ACTIVATIONS[self.mlp_hidden_act],
        )
        return plain_mlp(weights, *parts, self.hidden_size, inner, activation, self.mlp_bias)


class _Experts:
    """They may work in a narrower space. The router and the shared expert read the full width."""

    def __init__(self, config: NemotronConfig, weights: Weights, name: str) -> None:
        hidden, latent = config.hidden_size, config.moe_latent_size
        self._router = config.router(weights, f"{name}.gate", hidden)
        spec = ExpertsSpec(
            config.n_routed_experts,
            latent or hidden,
            config.moe_intermediate_size,
            ACTIVATIONS[config.mlp_hidden_act],
            gated=False,
        )
        self._mlps = ExpertMlps(weights, f"{name}.experts", spec)
        self._scale, self._latent = config.routed_scaling_factor, None
        if latent:
            parts = f"{name}.fc1_latent_proj", f"{name}.fc2_latent_proj"
            self._latent = plain_mlp(
                weights, *parts, hidden, latent, Activation.NONE, config.mlp_bias
            )
        inner = config.moe_shared_expert_intermediate_size
        self._shared = config.mlp(weights, f"{name}.shared_experts", inner)

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        latent, routing = self._latent, self._router(ops, source)
        inputs = latent.up(ops, source) if latent else source
        routed = ops.scale(self._mlps(ops, inputs, routing), self._scale)
        return ops.add(latent.down(ops, routed) if latent else routed, self._shared(ops, source))


class _Layer:
    def __init__(
        self,
        config: NemotronConfig,
        blueprint: Blueprint,
        name: str,
        kind: str,
        skipped_keys: int = 0,
    ) -> None:
        weights, mixer = blueprint.weights, f"{name}.mixer"
        self._norm = config.norm(weights, f"{name}.norm")
        self._mixer: Attention | Mamba | Mlp | _Experts
        if kind == "full_attention":
            spec = AttentionSpec(*config.heads, skipped_keys=skipped_keys)
            self._mixer = Attention(blueprint, mixer, config.hidden_size, spec)
        elif kind == "linear_attention":
            self._mixer = Mamba(blueprint, mixer, config.mamba)
        elif kind == "moe":
            self._mixer = _Experts(config, weights, mixer)
        else:
            self._mixer = config.mlp(weights, mixer, config.intermediate_size)

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs) -> Buffer:
        mixer, normed = self._mixer, self._norm(ops, hidden)
        if isinstance(mixer, Attention):
            return ops.add(hidden, mixer(ops, normed, step, angles=None))
        if isinstance(mixer, Mamba):
            return ops.add(hidden, mixer(ops, normed, step))
        return ops.add(hidden, mixer(ops, normed))


class Nemotron(LanguageModel):
    def __init__(self, config: NemotronConfig, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint, "backbone.embeddings", rope=None)
        self._layers = [
            _Layer(config, blueprint, f"backbone.layers.{layer}", kind)
            for layer, kind in enumerate(config.kinds)
        ]
        self._norm = config.norm(blueprint.weights, "backbone.norm_f")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = self.embed(ops, step)
        for layer in self._layers:
            hidden = layer(ops, hidden, step)
        return self._norm(ops, hidden)


class NemotronMtpHead(LanguageModel):
    """It shares the model's embeddings and LM head."""

    def __init__(self, config: NemotronConfig, blueprint: Blueprint) -> None:
        key, weights = "mtp_layers_block_type", blueprint.weights
        has_head = config.num_nextn_predict_layers
        config.require(has_head, "num_nextn_predict_layers", "the method mtp needs an MTP head")
        kinds = replace(config, num_hidden_layers=len(getattr(config, key))).layer_kinds(
            key, _MTP_KINDS
        )
        config.require(kinds == _MTP_KINDS, key, "the head must be attention and then experts")
        super().__init__(config, blueprint, "backbone.embeddings", rope=None)
        self._input = MtpInput(
            config.norm(weights, "mtp.layers.0.enorm"),
            config.norm(weights, "mtp.layers.0.hnorm"),
            linear(weights, {"mtp.layers.0.eh_proj": self.hidden_size}, 2 * self.hidden_size),
        )
        self._layers = [
            _Layer(config, blueprint, f"mtp.layers.{layer}", kind, skipped_keys=1)
            for layer, kind in enumerate(kinds)
        ]
        self._norm = config.norm(weights, "mtp.layers.1.final_layernorm")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = self._input(ops, self.embed(ops, step), step)
        for layer in self._layers:
            hidden = layer(ops, hidden, step)
        return self._norm(ops, hidden)


_RENAMES = [("backbone.embeddings", "backbone.embedding"), ("backbone.", "model.")]
FAMILY = Family(NemotronConfig, Nemotron, NemotronMtpHead, renames=_RENAMES)
