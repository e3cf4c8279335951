"""Gemma 4: dense, with experts, or with per-layer embeddings and shared caches."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import AttentionHeads, AttentionSpec
from ritorno.layers.audio_processor import AudioProcessor
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.caches import KvSpec
from ritorno.layers.configs import AttentionConfig, ExpertCount, Layers, rope_by_kind, text_settings
from ritorno.layers.experts import ExpertMlps, ExpertsSpec, Router
from ritorno.layers.image_processor import (
    ImageTokens,
)
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.mlp import gated_mlp, plain_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope, rope_of_kind
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import GemmaConfig
from ritorno.models.gemma.gemma4_audio import PROJECTION, ConformerConfig, UnifiedAudioConfig
from ritorno.models.gemma.gemma4_vision import (
    FilledBudgets,
    Gemma4VisionConfig,
    TimedFrames,
    TransformerConfig,
    UnifiedConfig,
)

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_HeadSettings = dict[Literal["head_dim", "num_key_value_heads"], Size]


class Gemma4TextConfig(GemmaConfig):
    vocab_size: Size = 262_144
    num_hidden_layers: Layers = 30
    sliding_window: Size = 512
    pad_token_id: Count = 0
    use_bidirectional_attention: Literal["vision"] | None = None
    per_layer_config: dict[Annotated[str, Meta(pattern="^[0-9]{1,9}$")], _HeadSettings] | None = (
        None
    )
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262_144
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: bool = False
    num_experts: ExpertCount = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(ropes=rope_by_kind(given, _FULL_ROPE, {"rope_theta": 1e4}))

    @property
    def kinds(self) -> list[str]:
        return [*super().kinds[:-1], "full_attention"]

    @property
    def storing_layers(self) -> int:
        return max(self.num_hidden_layers - self.num_kv_shared_layers, 0)

    def of_layer(self, layer: int) -> "Gemma4TextConfig":
        """Return the config with this layer's own heads."""
        own: dict[Any, Any] = {}
        if self.per_layer_config is not None:
            own = {int(key): one for key, one in self.per_layer_config.items()}.get(layer, {})
        elif self.kinds[layer] == "full_attention":
            own["head_dim"] = self.global_head_dim
            if self.attention_k_eq_v and self.num_global_key_value_heads:
                own["num_key_value_heads"] = self.num_global_key_value_heads
        AttentionConfig.check(config := replace(self, **own))
        return config

    def check(self) -> None:
        has_owners = {*self.kinds[: self.storing_layers]} == {*self.kinds}
        self.require(has_owners, "num_kv_shared_layers", "a layer of each kind must store its keys")
        self.require(self.pad_token_id < self.vocab_size, "pad_token_id", "it is no token")
        if self.enable_moe_block:
            for key in ("num_experts", "moe_intermediate_size"):
                self.require(getattr(self, key), key, "enable_moe_block needs it")
            self.require_top_k("top_k_experts", self.num_experts)

    def norm(self, weights: Weights, name: str | None, size: int | None = None) -> RmsNorm:
        return RmsNorm(weights, name, size or self.hidden_size, self.rms_norm_eps)


class _UnifiedTextConfig(Gemma4TextConfig):
    max_position_embeddings: Size = 262_144
    sliding_window: Size = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Count = 0


class Gemma4Config(Config):
    text_config: Gemma4TextConfig
    vision_config: TransformerConfig
    audio_config: ConformerConfig
    has_encoder: bool
    has_audio_encoder: bool
    boi_token_id: Count = 255_999
    eoi_token_id: Count = 258_882
    image_token_id: Count = 258_880
    boa_token_id: Count = 256_000
    eoa_token_index: Count = 258_883
    audio_token_id: Count = 258_881

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        text = text_settings(given, is_tied=True)
        return given.replace(
            text_config=text,
            has_encoder=given.has("vision_config"),
            has_audio_encoder=given.has("audio_config"),
        )


class Gemma4UnifiedConfig(Gemma4Config):
    text_config: _UnifiedTextConfig
    vision_config: UnifiedConfig  # type: ignore[assignment]
    audio_config: UnifiedAudioConfig  # type: ignore[assignment]


class _Attention:
    def __init__(
        self,
        config: Gemma4TextConfig,
        blueprint: Blueprint,
        name: str,
        kind: str,
        owner: KvSpec | None,
    ) -> None:
        weights, hidden, bias = blueprint.weights, config.hidden_size, config.attention_bias
        spec = AttentionSpec(
            *config.heads,
            window=(window := config.window(kind)),
            head_norm_epsilon=config.rms_norm_eps,
            scale=1,
            sees_whole_images=bool(window),
        )
        if owner and (owner.shape.heads, owner.shape.key_size) != config.heads[1:]:
            config.require(False, "per_layer_config", "layers that share a cache differ in shape")
        # With keys for values, the values are the keys from before their norm and their rotation.
        parts = "q" if owner else "qk" if config.attention_k_eq_v and not window else "qkv"
        self._widths = spec.widths[: len(parts)]
        outputs = {f"{name}.{part}_proj": spec.widths[at] for at, part in enumerate(parts)}
        self._input = linear(weights, outputs, hidden, bias)
        self.heads = AttentionHeads(blueprint, name, spec, owner)
        self._value_norm = config.norm(weights, None, spec.head_size)
        self._output = linear(weights, {f"{name}.o_proj": hidden}, spec.widths[0], bias)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer) -> Buffer:
        heads = self.heads
        queries, *stored = self._input(ops, source).split_columns(*self._widths)
        queries = heads.turn(ops, "q", queries, angles)
        if stored:
            values = self._value_norm(ops, stored[-1], heads.spec.kv_heads)
            step.store_kv(ops, heads.cache, heads.turn(ops, "k", stored[0], angles), values)
        return self._output(ops, heads.attend(ops, queries, step))


class _Experts:
    """They stand beside a layer's dense MLP, and each side has an output norm of its own."""

    def __init__(self, config: Gemma4TextConfig, weights: Weights, name: str) -> None:
        count, hidden = config.num_experts, config.hidden_size
        self._router_norm = config.norm(weights, None)
        self._router_scale = weights.vector(Tensor(f"{name}.router.scale", (hidden,)))
        self._router = Router(
            exact_linear(weights, Tensor(f"{name}.router.proj.weight", (count, hidden))),
            RouterSpec(config.top_k_experts),
            scales=weights.vector(Tensor(f"{name}.router.per_expert_scale", (count,))),
        )
        spec = ExpertsSpec(count, hidden, config.moe_intermediate_size, config.activation)
        self._mlps = ExpertMlps(weights, f"{name}.experts", spec)
        self._before = config.norm(weights, f"{name}.pre_feedforward_layernorm_2")
        self._after = config.norm(weights, f"{name}.post_feedforward_layernorm_2")
        self._after_dense = config.norm(weights, f"{name}.post_feedforward_layernorm_1")

    def __call__(self, ops: Ops, hidden: Buffer, dense: Buffer) -> Buffer:
        scaled = ops.multiply(self._router_norm(ops, hidden), self._router_scale)
        routing = self._router(ops, ops.scale(scaled, hidden.columns**-0.5))
        routed = self._mlps(ops, self._before(ops, hidden), routing)
        return ops.add(self._after_dense(ops, dense), self._after(ops, routed))


class _Layer:
    def __init__(
        self,
        config: Gemma4TextConfig,
        blueprint: Blueprint,
        name: str,
        kind: str,
        owner: KvSpec | None,
    ) -> None:
        weights, hidden = blueprint.weights, config.hidden_size
        self.attention = _Attention(config, blueprint, f"{name}.self_attn", kind, owner)
        inner = config.intermediate_size * (2 if owner and config.use_double_wide_mlp else 1)
        self._mlp = gated_mlp(weights, f"{name}.mlp", hidden, inner, config.activation)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            config.norm(weights, f"{name}.{part}_layernorm")
            for part in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._experts = _Experts(config, weights, name) if config.enable_moe_block else None
        if width := config.hidden_size_per_layer_input:
            parts = f"{name}.per_layer_input_gate", f"{name}.per_layer_projection"
            self._input_mlp = plain_mlp(weights, *parts, hidden, width, config.activation, False)
            self._after_input = config.norm(weights, f"{name}.post_per_layer_input_norm")
        self._scalar = weights.vector(Tensor(f"{name}.layer_scalar", (1,)))

    def __call__(
        self, ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer, own_input: Buffer | None
    ) -> Buffer:
        attended = self.attention(ops, self._before_attention(ops, hidden), step, angles)
        hidden = ops.add(hidden, self._after_attention(ops, attended))
        fed = self._mlp(ops, self._before_mlp(ops, hidden))
        if self._experts:
            fed = self._experts(ops, hidden, fed)
        hidden = ops.add(hidden, self._after_mlp(ops, fed))
        if own_input:
            mlp = self._input_mlp
            assert isinstance(mlp.activation, Activation)
            gated = ops.multiply(ops.activate(mlp.up(ops, hidden), mlp.activation), own_input)
            hidden = ops.add(hidden, self._after_input(ops, mlp.down(ops, gated)))
        return ops.multiply(hidden, self._scalar)


class _PerLayerInputs:
    """Their table is mapped: it is half of a small model, and a token reads one row of it."""

    def __init__(self, config: Gemma4TextConfig, weights: Weights) -> None:
        self._layers, self._width = config.num_hidden_layers, config.hidden_size_per_layer_input
        shape = config.vocab_size_per_layer_input, self._layers * self._width
        self._table = weights.table(Tensor("model.embed_tokens_per_layer.weight", shape))
        outputs = {"model.per_layer_model_projection": shape[1]}
        self._projection = linear(weights, outputs, config.hidden_size)
        self._norm = config.norm(weights, "model.per_layer_projection_norm", self._width)

    def __call__(self, ops: Ops, tokens: Buffer, embeddings: Buffer) -> list[Buffer]:
        projected = ops.scale(self._projection(ops, embeddings), embeddings.columns**-0.5)
        own = ops.scale(ops.table_rows(tokens, self._table), math.sqrt(self._width))
        both = ops.add(self._norm(ops, projected, self._layers), own)
        return ops.scale(both, math.sqrt(0.5)).split_columns(*[self._width] * self._layers)


class Gemma4Layers:
    def __init__(
        self, config: Gemma4TextConfig, blueprint: Blueprint, given_caches: Mapping[str, KvSpec]
    ) -> None:
        """A layer that stores nothing reads the last cache of its kind, which may be given."""
        self._ropes: dict[tuple[str, int], Rope] = {}
        self._layers: list[tuple[_Layer, tuple[str, int]]] = []
        last_caches = dict(given_caches)
        for number, kind in enumerate(config.kinds):
            own, owner = config.of_layer(number), None
            if number >= config.storing_layers:
                owner = last_caches[kind]
            if (turning := (kind, own.head_dim)) not in self._ropes:
                self._ropes[turning] = rope_of_kind(blueprint, own, config.ropes, kind)
            layer = _Layer(own, blueprint, f"model.layers.{number}", kind, owner)
            last_caches[kind] = layer.attention.heads.cache
            self._layers.append((layer, turning))

    def __call__(
        self, ops: Ops, hidden: Buffer, step: StepInputs, inputs: Sequence[Buffer] = ()
    ) -> Buffer:
        angles = {key: rope.angles(ops, step) for key, rope in self._ropes.items()}
        for (layer, turning), own_input in itertools.zip_longest(self._layers, inputs):
            hidden = step.tap(layer(ops, hidden, step, angles[turning], own_input))
        return hidden


class Gemma4(LanguageModel):
    def __init__(self, config: Gemma4Config, blueprint: Blueprint) -> None:
        text, weights = config.text_config, blueprint.weights
        super().__init__(text, blueprint, "model.embed_tokens", rope=None)
        self._layers = Gemma4Layers(text, blueprint, {})
        self._inputs = _PerLayerInputs(text, weights) if text.hidden_size_per_layer_input else None
        self._norm = text.norm(weights, "model.norm")
        self._logit_cap, self.media_stand_in = text.final_logit_softcapping, text.pad_token_id
        if config.has_encoder and (settings := blueprint.image_settings):
            vision: Gemma4VisionConfig = config.vision_config
            shape = vision.shape(settings, is_seen_whole=bool(text.use_bidirectional_attention))
            with weights.at_least_8_bits():
                self.encoder = vision.encoder(weights, settings, shape, self.hidden_size)
        # Those who quantize a checkpoint often leave this encoder out, and keep its config.
        has_audio = config.has_audio_encoder and weights.has(f"{PROJECTION}.weight")
        if has_audio and blueprint.audio_settings:
            with weights.at_least_8_bits():
                self.audio_encoder = config.audio_config.encoder(weights, self.hidden_size)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = self.embed(ops, step, math.sqrt(self.hidden_size))
        inputs = self._inputs(ops, step.tokens, hidden) if self._inputs else []
        return self._norm(ops, self._layers(ops, hidden, step, inputs))

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        logits = super().logits(ops, hidden)
        return ops.soft_cap(logits, self._logit_cap) if self._logit_cap else logits


def _images(config: Gemma4Config, settings: ModelConfig) -> FilledBudgets | None:
    fences = config.boi_token_id, config.eoi_token_id
    tokens = ImageTokens(config.image_token_id, config.image_token_id, fences)
    return config.vision_config.images(settings, tokens) if config.has_encoder else None


def _video(config: Gemma4Config, settings: ModelConfig) -> TimedFrames:
    return TimedFrames(settings)


def _audio(config: Gemma4Config, settings: ModelConfig) -> AudioProcessor | None:
    tokens = config.audio_token_id, config.boa_token_id, config.eoa_token_index
    return config.audio_config.processor(settings, *tokens) if config.has_audio_encoder else None


_RENAMES = [
    ("model.", "model.language_model."),
    ("vision_embedder.", "embed_vision."),
    ("embed_vision.embedding_", "embed_vision.multimodal_embedder.embedding_"),
]
FAMILY = Family(Gemma4Config, Gemma4, images=_images, video=_video, audio=_audio, renames=_RENAMES)
UNIFIED = Family(
    Gemma4UnifiedConfig, Gemma4, images=_images, video=_video, audio=_audio, renames=_RENAMES
)


def _gguf_settings(header: Header) -> Settings:
    kinds, widths = header.kinds(), header.each_layer("feed_forward_length")
    heads = dict(zip(kinds, header.each_layer("attention.head_count_kv"), strict=True))
    own_inputs = header.get("embedding_length_per_layer_input", Count, 0)
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    settings = header.take(
        head_dim="attention.key_length_swa",
        global_head_dim="attention.key_length",
        num_kv_shared_layers="attention.shared_kv_layers",
        num_experts="expert_count",
        top_k_experts="expert_used_count",
    )
    if own_inputs:
        table = header.file.tensor("per_layer_token_embd.weight")
        settings["vocab_size_per_layer_input"] = table.rows
    return settings | {
        "layer_types": kinds,
        "rope_parameters": header.ropes_by_kind(),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_key_value_heads": heads.get("sliding_attention", heads[kinds[0]]),
        "num_global_key_value_heads": heads.get("full_attention"),
        "attention_k_eq_v": not header.file.has(rf"^blk\.{first_full}\.attn_v\."),
        "hidden_size_per_layer_input": own_inputs,
        "use_bidirectional_attention": None if own_inputs else "vision",
        "enable_moe_block": header.file.has("ffn_gate_inp"),
    }


_GGUF_NAMES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "layer_scalar": "layer_output_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
GGUF = Architecture("gemma4_text", _gguf_settings, names=_GGUF_NAMES)
