"""LFM2, dense and with experts, and LFM3: a gated short convolution in most layers."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import Attention, AttentionSpec, GatedAttention
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    AttentionConfig,
    ExpertCount,
    RopeByKind,
    Taps,
    respelled,
    rope_by_kind,
)
from ritorno.layers.convolution import CausalConv
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import linear
from ritorno.layers.mlp import NUMBERED_MLPS, gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope, rope_of_kind
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import FeedForward, Mixer
from ritorno.models.family import Family


class Lfm2Config(AttentionConfig):
    num_key_value_heads: Size = 8
    max_position_embeddings: Size = 128_000
    tie_word_embeddings: bool = True
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1_000_000
    intermediate_size: Size = 12_288
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1
    block_multiple_of: Size = 256
    conv_bias: bool = False
    conv_L_cache: Taps = 3
    layer_types: tuple[str, ...] | None = None
    full_attn_idxs: tuple[int, ...] | None = None

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        older = {"tie_word_embeddings": "tie_embedding", "intermediate_size": "block_ff_dim"}
        return super().respell(respelled(given, rms_norm_eps="norm_eps", **older))

    @property
    def kinds(self) -> list[str]:
        if self.layer_types is not None:
            return self.layer_kinds("layer_types", ("conv", "full_attention"))
        layers = range(self.num_hidden_layers)
        attending = layers if self.full_attn_idxs is None else self.full_attn_idxs
        return ["full_attention" if layer in attending else "conv" for layer in layers]

    @property
    def has_output_norms(self) -> bool:
        return False

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.rms_norm_eps)

    def rotary(self, blueprint: Blueprint, kind: str) -> Rope:
        return Rope(blueprint, self)

    def attention(self, blueprint: Blueprint, name: str, kind: str) -> Mixer:
        spec = AttentionSpec(*self.heads, head_norm_epsilon=self.rms_norm_eps)
        return Attention(blueprint, name, self.hidden_size, spec)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        inner = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            inner = int(2 * inner / 3)
            if self.block_ffn_dim_multiplier:
                inner = int(self.block_ffn_dim_multiplier * inner)
                inner += -inner % self.block_multiple_of
        self.require(inner, "intermediate_size", "the MLP would have no width")
        return gated_mlp(weights, name, self.hidden_size, inner, Activation.SILU)


class Lfm2MoeConfig(Lfm2Config):
    intermediate_size: Size = 7168
    block_auto_adjust_ff_dim: bool = False
    moe_intermediate_size: Size = 1792
    num_dense_layers: Count = 2
    num_experts: ExpertCount = 32
    num_experts_per_tok: Size = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if layer < self.num_dense_layers:
            return super().feed_forward(weights, name, layer)
        count = self.num_experts
        self.require(count, "num_experts", f"layer {layer} has experts")
        self.require_top_k("num_experts_per_tok", count)
        spec = ExpertsSpec(count, self.hidden_size, self.moe_intermediate_size, Activation.SILU)
        routing = RouterSpec(
            self.num_experts_per_tok, self.norm_topk_prob, sum_epsilon=1e-6, is_sigmoid=True
        )
        bias = (
            weights.vector(Tensor(f"{name}.expert_bias", (count,)))
            if self.use_expert_bias
            else None
        )
        experts = Experts(weights, name, spec, routing, bias)
        return lambda ops, source: ops.scale(experts(ops, source), self.routed_scaling_factor)


class Lfm3Config(Lfm2Config):
    num_key_value_heads: Size = 4
    head_dim: Size = 128
    intermediate_size: Size = 7680
    block_auto_adjust_ff_dim: bool = False
    conv_L_cache: Taps = 7
    sliding_window: Size | None = 256
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True
    attention_bias: bool = False
    ropes: RopeByKind

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
        return super().respell(given.replace(ropes=rope_by_kind(given, full, {"rope_theta": 1e4})))

    @property
    def kinds(self) -> list[str]:
        usual = ["sliding_attention", "conv", "full_attention", "conv"]
        if self.layer_types is not None:
            return self.layer_kinds("layer_types", sorted({*usual}))
        return ["conv", *(usual[layer % 4] for layer in range(1, self.num_hidden_layers))]

    @property
    def has_output_norms(self) -> bool:
        return self.use_sandwich_norm

    def rotary(self, blueprint: Blueprint, kind: str) -> Rope:
        return rope_of_kind(blueprint, self, self.ropes, kind)

    def attention(self, blueprint: Blueprint, name: str, kind: str) -> Mixer:
        window, bias = (
            self.sliding_window if kind == "sliding_attention" else None,
            self.attention_bias,
        )
        spec = AttentionSpec(*self.heads, bias, bias, window, head_norm_epsilon=self.rms_norm_eps)
        if self.use_attention_gate:
            return GatedAttention(blueprint, name, self.hidden_size, spec, gates=spec.heads)
        return Attention(blueprint, name, self.hidden_size, spec)


class _ShortConv:
    def __init__(self, config: Lfm2Config, blueprint: Blueprint, name: str) -> None:
        weights, hidden, bias = blueprint.weights, config.hidden_size, config.conv_bias
        self._input = linear(weights, {f"{name}.in_proj": 3 * hidden}, hidden, bias)
        self._conv = CausalConv(blueprint, f"{name}.conv", hidden, config.conv_L_cache, bias)
        self._output = linear(weights, {f"{name}.out_proj": hidden}, hidden, bias)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        before, after, values = self._input(ops, source).split_columns(*[source.columns] * 3)
        convolved = self._conv(ops, ops.multiply(before, values), step)
        return self._output(ops, ops.multiply(after, convolved))


class _Layer:
    def __init__(self, config: Lfm2Config, blueprint: Blueprint, layer: int, kind: str) -> None:
        weights, name = blueprint.weights, f"model.layers.{layer}"
        self._mixer = (
            _ShortConv(config, blueprint, f"{name}.conv")
            if kind == "conv"
            else config.attention(blueprint, f"{name}.self_attn", kind)
        )
        self._mlp = config.feed_forward(weights, f"{name}.feed_forward", layer)
        self._mixer_norm = config.norm(weights, f"{name}.operator_norm")
        self._mlp_norm = config.norm(weights, f"{name}.ffn_norm")
        self._after_mixer, self._after_mlp = (
            config.norm(weights, f"{name}.post_{part}_norm") if config.has_output_norms else None
            for part in ("operator", "ffn")
        )

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        mixed = self._mixer(ops, self._mixer_norm(ops, hidden), step, angles)
        hidden = ops.add(hidden, self._after_mixer(ops, mixed) if self._after_mixer else mixed)
        fed = self._mlp(ops, self._mlp_norm(ops, hidden))
        return ops.add(hidden, self._after_mlp(ops, fed) if self._after_mlp else fed)


class Lfm(LanguageModel):
    def __init__(self, config: Lfm2Config, blueprint: Blueprint) -> None:
        kinds = config.kinds
        self._ropes = {kind: config.rotary(blueprint, kind) for kind in sorted({*kinds} - {"conv"})}
        super().__init__(config, blueprint, "model.embed_tokens", self._ropes.get("full_attention"))
        self._layers = [
            (_Layer(config, blueprint, layer, kind), kind) for layer, kind in enumerate(kinds)
        ]
        self._norm = config.norm(blueprint.weights, "model.embedding_norm")  # It is the final one.

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles = {kind: rope.angles(ops, step) for kind, rope in self._ropes.items()}
        hidden = self.embed(ops, step)
        for layer, kind in self._layers:
            hidden = step.tap(layer(ops, hidden, step, angles.get(kind)))
        return self._norm(ops, hidden)


RENAMES = [
    *NUMBERED_MLPS,
    ("self_attn.o_proj", "self_attn.out_proj"),
    ("self_attn.gate_proj", "self_attn.g_proj"),
    (".q_norm", ".q_layernorm"),
    (".k_norm", ".k_layernorm"),
]
DENSE = Family(Lfm2Config, Lfm, renames=RENAMES)
MOE = Family(Lfm2MoeConfig, Lfm, renames=RENAMES)
LFM3 = Family(Lfm3Config, Lfm, renames=RENAMES)


def _gguf_settings(header: Header) -> Settings:
    return header.take(
        conv_L_cache="shortconv.l_cache",
        num_dense_layers="leading_dense_block_count",
        num_experts="expert_count",
        routed_scaling_factor="expert_weights_scale",
    ) | {
        "layer_types": header.kinds("conv"),
        "block_auto_adjust_ff_dim": False,
        "use_expert_bias": header.file.has("exp_probs_b"),
    }


def _gguf_lfm3(header: Header) -> Settings:
    return _gguf_settings(header) | {
        "rope_parameters": header.ropes_by_kind(),
        "use_sandwich_norm": header.file.has("post_ffw_norm"),
        "use_attention_gate": header.file.has("attn_gate"),
    }


_GGUF_NAMES = {r"conv\.(conv|in_proj|out_proj)": r"shortconv.\1"}
GGUF = Architecture("lfm2", _gguf_settings, names=_GGUF_NAMES)
GGUF_MOE = Architecture("lfm2_moe", _gguf_settings, names=_GGUF_NAMES)
GGUF_LFM3 = Architecture("lfm3", _gguf_lfm3, names=_GGUF_NAMES)
