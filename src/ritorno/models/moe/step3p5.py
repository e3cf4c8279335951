"""Step 3.5: gated attention, and experts that are clamped."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.attention import (
    AttentionSpec,
    GatedAttention,
)
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ExpertCount,
    Layers,
    respelled,
    text_settings,
    with_defaults,
)
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.norms import RmsNorm
from ritorno.models.dense.llama import FeedForward, Llama, Mixer
from ritorno.models.dense.sliding import KINDS, SlidingConfig, with_ropes
from ritorno.models.family import Family
from ritorno.models.moe.clamped import GGUF_LIMITS, ClampedConfig


class StepConfig(SlidingConfig, ClampedConfig):
    num_key_value_heads: Size = 8
    num_sliding_attention_heads: Size | None = None
    head_dim: Size = 128
    query_pre_attn_scalar: Positive | None = None
    max_position_embeddings: Size = 128_000
    rms_norm_eps: Positive = 1e-5
    intermediate_size: Size = 11_264
    moe_intermediate_size: Size = 1280
    share_expert_dim: Size = 1280
    n_routed_experts: ExpertCount = 288
    num_experts_per_tok: Size = 8
    first_k_dense_replace: Count = 3
    num_nextn_predict_layers: Count = 0
    mtp_layer_types: tuple[str, ...] = ()
    mtp_mlp_layer_types: tuple[str, ...] = ()
    mlp_bias: Literal[False] = False
    use_head_wise_attn_gate: Literal[True] = True
    moe_router_activation: Literal["sigmoid"] = "sigmoid"
    norm_expert_weight: Literal[True] = True

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(
            text_settings(given),
            num_key_value_heads="num_attention_groups",
            n_routed_experts="moe_num_experts",
            num_experts_per_tok="moe_top_k",
            share_expert_dim="share_expert_dims",
            routed_scaling_factor="moe_router_scaling_factor",
        )
        given.unchecked("per_layer_config")  # transformers makes it from the sliding layers' heads.
        heads = given.section("attention_other_setting", True).unchecked("num_attention_heads")
        given = with_defaults(given, num_sliding_attention_heads=heads)
        if listed := given.get("moe_layers_enum", str | list[int], ""):
            sparse = {
                str(one).strip()
                for one in (listed.split(",") if isinstance(listed, str) else listed)
            }
            layers = range(given.get("num_hidden_layers", Layers) + 1)
            kinds = ["sparse" if str(layer) in sparse else "dense" for layer in layers]
            given = with_defaults(given, mlp_layer_types=kinds)
        ropes = (_published_rope(given, kind) for kind in KINDS)
        return super().respell(with_ropes(given, *ropes).replace(rope_theta=None))

    @property
    def usual_share(self) -> float:
        return 1

    @property
    def shared_size(self) -> int:
        return self.share_expert_dim

    def kind(self, layer: int) -> str:
        if layer < self.num_hidden_layers:
            return super().kind(layer)
        kind = (*self.mtp_layer_types, *(self.layer_types or ())[layer:], KINDS[0])[0]
        self.require(kind in KINDS, "layer_types", f"this family has only {', '.join(KINDS)}")
        return kind

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.rms_norm_eps, zero_centered=True)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        heads, kv_heads, size = self.heads
        if self.kind(layer) == "sliding_attention":
            heads = self.num_sliding_attention_heads or heads
            rule = f"it must be a multiple of {kv_heads}"
            self.require(heads % kv_heads == 0, "num_sliding_attention_heads", rule)
        spec = AttentionSpec(
            heads,
            kv_heads,
            size,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=self.window(layer),
            head_norm_epsilon=self.rms_norm_eps,
            norms="zero-centered",
            scale=(self.query_pre_attn_scalar or size) ** -0.5,
            skipped_keys=self.skipped_keys(layer),
        )
        return GatedAttention(blueprint, name, self.hidden_size, spec, heads, "g_proj")

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        later = *self.mtp_mlp_layer_types, *(self.mlp_layer_types or ())[layer:], "dense"
        if layer == self.num_hidden_layers and later[0] == "dense":
            return self.mlp(weights, name, self.intermediate_size, layer)
        return super().feed_forward(weights, name, layer)


def _published_rope(given: ModelConfig, kind: str) -> dict[str, Any]:
    """Published configs list these settings layer by layer."""
    kinds, own = given.get("layer_types", list[str], [KINDS[0]]), {"rope_theta": 1e4}
    for key, listed in ("rope_theta",) * 2, ("partial_rotary_factor", "partial_rotary_factors"):
        each = given.get(listed, list[float] | float, [])
        values = (
            {one for one, its in zip(each, kinds, strict=False) if its == kind}
            if isinstance(each, list)
            else {each}
        )
        if len(values) > 1:
            raise CheckpointError(f"{listed} must be the same on all the layers of {kind}")
        own |= {key: values.pop()} if values else {}
    return own


def mtp_head(config: StepConfig, blueprint: Blueprint) -> MtpHead:
    """The first of the checkpoint's heads makes every draft."""
    has_head, number = config.num_nextn_predict_layers, config.num_hidden_layers
    config.require(has_head, "num_nextn_predict_layers", "the method mtp needs an MTP head")
    name, parts = f"model.layers.{number}", ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    names = replace(
        MtpNames(*(f"{name}.{part}" for part in parts)), head=f"{name}.shared_head.head"
    )
    layer, rope = (
        config.layer(blueprint, name, number),
        config.rotary_of(blueprint, config.kind(number)),
    )
    return MtpHead(config, blueprint, names, partial(config.norm, blueprint.weights), [layer], rope)


RENAMES = [
    ("model.", "model.language_model."),
    (".mlp.gate.weight", ".moe.gate.weight"),
    (".mlp.gate.e_score_correction_bias", ".moe.router_bias"),
    (".mlp.shared_experts.", ".share_expert."),
    *((f".mlp.experts.{part}_proj", f".moe.{part}_proj.weight") for part in ("gate", "up", "down")),
    (".shared_head.", ".transformer.shared_head."),
    (".shared_head.head", ".shared_head.output"),
]
FAMILY = Family(StepConfig, Llama, mtp_head, renames=RENAMES)


def _gguf_settings(header: Header) -> Settings:
    kinds, size = header.kinds(), header.size("attention.key_length")
    heads = dict(zip(kinds, header.each_layer("attention.head_count"), strict=True))
    full = header.rope(partial_rotary_factor=0.5)
    if header.file.has("^rope_freqs"):  # Llama 3's scaling, padded to a whole head.
        divisors = header.floats("rope_freqs")[: size // 4]
        full |= dict.fromkeys(("short_factor", "long_factor"), divisors)
        full |= {"rope_type": "longrope", "attention_factor": 1}
    sliding = {"rope_theta": header.get("rope.freq_base_swa", float, 1e4)}
    head_slides = header.get("attention.sliding_window_pattern", list[bool], [])[header.layers :]
    has_experts = f"blk.{header.layers}.ffn_gate_inp.weight" in header.file.tensors
    return (
        header.grouped_experts()
        | header.take(**GGUF_LIMITS)
        | {
            "layer_types": kinds,
            "mlp_layer_types": header.mlp_kinds(),
            "mtp_layer_types": [KINDS[one] for one in head_slides],
            "mtp_mlp_layer_types": ["sparse" if has_experts else "dense"],
            "num_attention_heads": heads.get(KINDS[0], max(heads.values())),
            "num_sliding_attention_heads": heads.get(KINDS[1]),
            "share_expert_dim": header.size("expert_shared_feed_forward_length"),
            "rope_parameters": dict(zip(KINDS, (full, sliding), strict=True)),
        }
    )


_GGUF_NAMES = {r"self_attn\.g_proj": "attn_gate"}
GGUF = Architecture("step3p5", _gguf_settings, centered_norms=r"norm\.weight$", names=_GGUF_NAMES)
