"""Qwen3.5, dense and with experts: the gated delta rule in most layers, and gated attention in the
rest. Its images go through Qwen3-VL's encoder."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, DeltaShape
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.delta_rule import DeltaWeights
from ritorno.ir.ops.select_keys import Selection
from ritorno.layers.attention import AttentionHeads, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import AttentionConfig, ExpertCount, Layers, Silu, Taps, text_settings
from ritorno.layers.convolution import CausalConv
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import exact_linear, linear, linear_of
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope, alternating_axes
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import FeedForward
from ritorno.models.family import Family
from ritorno.models.qwen import qwen3_vl
from ritorno.models.qwen.qwen2_5_vl import WholeImages
from ritorno.models.qwen.qwen2_moe import SparseMlp
from ritorno.models.qwen.qwen3_vl import WRAPPED, Qwen3VisionConfig
from ritorno.models.qwen.video import timed_pairs

_SECTIONS = 11, 11, 10


class Qwen35Config(AttentionConfig):
    vocab_size: Size = 248_320
    hidden_size: Size = 4096
    num_hidden_layers: Layers = 32
    max_position_embeddings: Size = 32_768
    hidden_act: Silu = "silu"
    intermediate_size: Size = 12_288
    layer_types: tuple[str, ...] | None = None
    full_attention_interval: Size = 4
    num_attention_heads: Size = 16
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    attention_bias: bool = False
    attn_output_gate: bool = True
    linear_conv_kernel_dim: Taps = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Annotated[int, Meta(ge=1, le=256)] = 128
    linear_value_head_dim: Annotated[int, Meta(ge=1, le=512)] = 128
    mtp_num_hidden_layers: Count = 1
    mtp_use_dedicated_embeddings: bool = False
    vision_config: Qwen3VisionConfig
    has_encoder: bool
    image_token_id: Count = 248_056

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        outer = {key: given.unchecked(key) for key in ("vision_config", "image_token_id")}
        text = text_settings(given).replace(**outer, has_encoder=given.has("vision_config"))
        return super().respell(text)

    def check(self) -> None:
        super().check()
        self.require(self.attn_output_gate, "attn_output_gate", "attention is always gated")
        heads = self.linear_num_value_heads
        is_even = heads % self.linear_num_key_heads == 0
        self.require(is_even, "linear_num_key_heads", f"it must divide {heads} value heads")

    def require_mtp_head(self) -> None:
        layers, is_own = self.mtp_num_hidden_layers, self.mtp_use_dedicated_embeddings
        self.require(layers == 1, "mtp_num_hidden_layers", "the method mtp needs an MTP head of 1")
        self.require(not is_own, "mtp_use_dedicated_embeddings", "only shared ones are supported")

    @property
    def kinds(self) -> list[str]:
        if self.layer_types is not None:
            return self.layer_kinds("layer_types", ("linear_attention", "full_attention"))
        return [
            "linear_attention" if (layer + 1) % self.full_attention_interval else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]

    @property
    def delta_gate(self) -> Activation:
        return Activation.SILU

    @property
    def usual_share(self) -> float:
        """Of a head, the part that turns."""
        return 0.25

    def rotary(self, blueprint: Blueprint) -> Rope:
        # Text is at the same position on all three axes of M-RoPE, so alone it needs only one.
        has_images = self.has_encoder and blueprint.image_settings
        axis_of = alternating_axes(self.rope, _SECTIONS) if has_images else ()
        return Rope(blueprint, self, axis_of, partial_factor=self.usual_share)

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.rms_norm_eps, zero_centered=True)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        return gated_mlp(weights, name, self.hidden_size, self.intermediate_size, self.activation)

    def delta_inputs(self, name: str, shape: DeltaShape) -> tuple[list[Tensor], list[Tensor]]:
        """Name the weights whose rows make q, k, v and z, and those whose rows make b and a."""
        widths = {"qkv": sum(shape.input_widths), "z": shape.input_widths[-1]}
        qkv, z, b, a = (
            Tensor(f"{name}.in_proj_{part}.weight", (width, self.hidden_size))
            for part, width in (widths | dict.fromkeys("ba", shape.value_heads)).items()
        )
        return [qkv, z], [b, a]


class Qwen35MoeConfig(Qwen35Config):
    hidden_size: Size = 2048
    num_hidden_layers: Layers = 40
    num_key_value_heads: Size = 2
    num_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def check(self) -> None:
        super().check()
        self.require_top_k("num_experts_per_tok", self.num_experts)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        self.require(self.num_experts, "num_experts", "every layer has experts")
        return SparseMlp(self, weights, name, renormalize=True)


class GatedDeltaNet:
    def __init__(self, config: Qwen35Config, blueprint: Blueprint, name: str) -> None:
        weights, heads = blueprint.weights, config.linear_num_value_heads
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        shape = DeltaShape(config.linear_num_key_heads, heads, *sizes, blueprint.draft_tokens)
        self._widths = channels, inner = sum(shape.input_widths), shape.input_widths[-1]
        qkvz, ba = config.delta_inputs(name, shape)
        self._qkvz = linear_of(weights, qkvz)
        self._ba = exact_linear(weights, *ba, takes_adapters=True)
        self._conv = CausalConv(
            blueprint, f"{name}.conv1d", channels, config.linear_conv_kernel_dim
        )
        self._weights = DeltaWeights(
            shape,
            dt_bias=weights.vector(Tensor(f"{name}.dt_bias", (heads,))),
            a_log=weights.vector(Tensor(f"{name}.A_log", (heads,))),
        )
        self._gate = config.delta_gate
        self._state = blueprint.add_state(
            blueprint.add_heads(shape.key_heads, heads) * shape.head_floats
        )
        self._norm = RmsNorm(weights, f"{name}.norm", shape.value_size, config.rms_norm_eps)
        self._output = linear(weights, {f"{name}.out_proj": config.hidden_size}, inner)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        heads = self._weights.shape.value_heads
        qkv, z = self._qkvz(ops, source).split_columns(*self._widths)
        b, a = self._ba(ops, source).split_columns(heads, heads)
        qkv = ops.activate(self._conv(ops, qkv, step), Activation.SILU)
        recalled = ops.delta_rule(qkv, a, b, *step.states[self._state], self._weights)
        gated = ops.multiply(self._norm(ops, recalled, heads), ops.activate(z, self._gate))
        return self._output(ops, gated)


class Qwen35Attention:
    def __init__(
        self, config: Qwen35Config, blueprint: Blueprint, name: str, skipped_keys: int = 0
    ) -> None:
        weights, hidden, bias = blueprint.weights, config.hidden_size, config.attention_bias
        spec = AttentionSpec(
            *config.heads,
            head_norm_epsilon=config.rms_norm_eps,
            norms="zero-centered",
            skipped_keys=skipped_keys,
        )
        inner, kv_width, _ = spec.widths

        def parts(suffix: str, *inputs: int) -> list[Tensor]:
            both = Tensor(f"{name}.q_proj.{suffix}", (2 * inner, *inputs))
            queries, gates = both.split(spec.head_size, spec.head_size)
            kv = [Tensor(f"{name}.{part}_proj.{suffix}", (kv_width, *inputs)) for part in "kv"]
            return [queries, *kv, gates]

        self._widths = sum(spec.widths), inner
        self._input = linear_of(weights, parts("weight", hidden), parts("bias") if bias else ())
        self._heads = AttentionHeads(blueprint, name, spec)
        self._output = linear(weights, {f"{name}.o_proj": hidden}, inner, bias)

    def __call__(
        self,
        ops: Ops,
        source: Buffer,
        step: StepInputs,
        angles: Buffer | None,
        selected: Selection | None = None,
    ) -> Buffer:
        qkv, gate = self._input(ops, source).split_columns(*self._widths)
        attended = self._heads(ops, qkv, step, angles, selected)
        return self._output(ops, ops.multiply(attended, ops.activate(gate, Activation.SIGMOID)))


class _Layer:
    def __init__(
        self,
        config: Qwen35Config,
        blueprint: Blueprint,
        name: str,
        layer: int,
        kind: str,
        skipped_keys: int = 0,
    ) -> None:
        self._mixer_norm = config.norm(blueprint.weights, f"{name}.input_layernorm")
        self._mixer = (
            Qwen35Attention(config, blueprint, f"{name}.self_attn", skipped_keys)
            if kind == "full_attention"
            else GatedDeltaNet(config, blueprint, f"{name}.linear_attn")
        )
        self._mlp_norm = config.norm(blueprint.weights, f"{name}.post_attention_layernorm")
        self._mlp = config.feed_forward(blueprint.weights, f"{name}.mlp", layer)

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        hidden = ops.add(hidden, self._mixer(ops, self._mixer_norm(ops, hidden), step, angles))
        return ops.add(hidden, self._mlp(ops, self._mlp_norm(ops, hidden)))


class Qwen35(LanguageModel):
    def __init__(self, config: Qwen35Config, blueprint: Blueprint) -> None:
        weights = blueprint.weights
        super().__init__(config, blueprint, "model.embed_tokens", config.rotary(blueprint))
        if config.has_encoder and (settings := blueprint.image_settings):
            self.encoder = config.vision_config.encoder(weights, settings, self.hidden_size)
        self._layers = [
            _Layer(config, blueprint, f"model.layers.{layer}", layer, kind)
            for layer, kind in enumerate(config.kinds)
        ]
        self._norm = config.norm(weights, "model.norm")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles, hidden = self.angles(ops, step), self.embed(ops, step)
        for layer in self._layers:
            hidden = step.tap(layer(ops, hidden, step, angles))
        return self._norm(ops, hidden)


def mtp_head(config: Qwen35Config, blueprint: Blueprint) -> MtpHead:
    config.require_mtp_head()
    names = MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    layer = _Layer(config, blueprint, "mtp.layers.0", 0, "full_attention", skipped_keys=1)
    norm = partial(config.norm, blueprint.weights)
    return MtpHead(config, blueprint, names, norm, [layer], config.rotary(blueprint))


def images(config: Qwen35Config, settings: ModelConfig) -> WholeImages | None:
    if not config.has_encoder:
        return None
    return config.vision_config.images(settings, config.image_token_id)


DENSE = Family(Qwen35Config, Qwen35, mtp_head, images, WRAPPED, video=timed_pairs)
MOE = Family(Qwen35MoeConfig, Qwen35, mtp_head, images, WRAPPED, video=timed_pairs)


def _gguf_settings(header: Header) -> Settings:
    heads = header.size("ssm.time_step_rank")
    settings = header.take(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        full_attention_interval="full_attention_interval",
        num_experts="expert_count",
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
    )
    if header.keys.has("attention.recurrent_layers"):
        recurs = header.each_layer("attention.recurrent_layers")
        settings["layer_types"] = [
            "linear_attention" if one else "full_attention" for one in recurs
        ]
    return settings | {
        "linear_num_value_heads": heads,
        "linear_value_head_dim": header.size("ssm.inner_size") // heads,
        "mtp_num_hidden_layers": header.mtp_layers,
        "rope_parameters": header.partial_rope(),
    }


_CENTERED_NORMS = r"(?<!linear_attn\.)norm\.weight$|pre_fc_norm|\.ple\.norm_"
GGUF = Architecture(
    "qwen3_5_text", _gguf_settings, centered_norms=_CENTERED_NORMS, deals_value_heads=True
)
GGUF_MOE = replace(GGUF, model_type="qwen3_5_moe_text")
GGUF_VISION = replace(qwen3_vl.GGUF, model_type="qwen3_5")
GGUF_MOE_VISION = replace(qwen3_vl.GGUF, model_type="qwen3_5_moe")
