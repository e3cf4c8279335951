"""Nemotron-H: each layer is one mixer, which is Mamba, attention, an MLP or experts."""

from dataclasses import replace
from functools import partial

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Size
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
    respelled,
)
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.experts import ExpertMlps, ExpertsSpec, GroupedRouterConfig
from ritorno.layers.language_model import DecoderLayer
from ritorno.layers.mamba import Mamba, MambaSpec
from ritorno.layers.mlp import Mlp, plain_mlp
from ritorno.models.family import Family
from ritorno.models.hybrid.mamba2 import (
    EMBEDDING,
    SINGULAR,
    MixerStack,
    MixerStackConfig,
    gguf_settings,
)

_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_MTP_KINDS = ["full_attention", "moe"]


class NemotronConfig(AttentionConfig, MixerStackConfig, GroupedRouterConfig):
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    layers_block_type: tuple[str, ...]
    attention_bias: bool = False
    sliding_window: Size | None = None
    intermediate_size: Size = 21_504
    mlp_hidden_act: ActivationName = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    mamba_hidden_act: Silu = "silu"
    ssm_state_size: Size = 128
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
    def spec(self) -> MambaSpec:
        heads = self.mamba_num_heads
        return self.mamba(heads * self.mamba_head_dim, heads, self.ssm_state_size)

    def check(self) -> None:
        super().check()
        self.require(not self.attention_bias, "attention_bias", "attention has no biases")
        self.require(not self.sliding_window, "sliding_window", "attention has no window")
        self.spec.check(self, "mamba_num_heads", "n_groups", "ssm_state_size")

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> DecoderLayer:
        return self.mixer_of_kind(blueprint, name, self.kinds[layer])

    def mixer_of_kind(
        self, blueprint: Blueprint, name: str, kind: str, skipped_keys: int = 0
    ) -> DecoderLayer:
        if kind == "full_attention":
            spec = AttentionSpec(*self.heads, skipped_keys=skipped_keys)
            return Attention(blueprint, name, self.hidden_size, spec)
        if kind == "linear_attention":
            return Mamba(blueprint, name, self.spec)
        weights, inner = blueprint.weights, self.intermediate_size
        mlp = _Experts(self, weights, name) if kind == "moe" else self.mlp(weights, name, inner)
        return lambda ops, source, *_: mlp(ops, source)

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


def mtp_head(config: NemotronConfig, blueprint: Blueprint) -> MtpHead:
    key, weights = "mtp_layers_block_type", blueprint.weights
    has_head = config.num_nextn_predict_layers
    config.require(has_head, "num_nextn_predict_layers", "the method mtp needs an MTP head")
    of_head = replace(config, num_hidden_layers=len(getattr(config, key)))
    kinds = of_head.layer_kinds(key, _MTP_KINDS)
    config.require(kinds == _MTP_KINDS, key, "the head must be attention and then experts")
    layers = [
        config.layer(weights, name, config.mixer_of_kind(blueprint, f"{name}.mixer", kind, 1))
        for name, kind in zip(("mtp.layers.0", "mtp.layers.1"), kinds, strict=True)
    ]
    parts = "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"
    names = replace(MtpNames(*(f"mtp.layers.{part}" for part in parts)), embedding=EMBEDDING)
    return MtpHead(config, blueprint, names, partial(config.norm, weights), layers, rope=None)


FAMILY = Family(NemotronConfig, MixerStack, mtp_head, renames=[SINGULAR, ("backbone.", "model.")])


def _gguf_mixers(header: Header) -> Settings:
    has_experts, heads = header.keys.has("expert_count"), header.size("ssm.time_step_rank")
    layers = zip(
        header.kinds("linear_attention"), header.each_layer("feed_forward_length"), strict=True
    )
    settings = gguf_settings(header) | (header.grouped_experts() if has_experts else {})
    return (
        settings
        | header.take(
            layer_norm_epsilon="attention.layer_norm_epsilon",
            ssm_state_size="ssm.state_size",
            moe_shared_expert_intermediate_size="expert_shared_feed_forward_length",
            moe_latent_size="moe_latent_size",
        )
        | {
            "layers_block_type": [
                ("moe" if has_experts else "mlp") if width else kind for kind, width in layers
            ],
            "mamba_num_heads": heads,
            "mamba_head_dim": header.size("ssm.inner_size") // heads,
        }
    )


_GGUF_NAMES = {
    r"mixer\.fc1_latent_proj": "ffn_latent_down",
    r"mixer\.fc2_latent_proj": "ffn_latent_up",
}
GGUF = Architecture("nemotron_h", _gguf_mixers, names=_GGUF_NAMES)
