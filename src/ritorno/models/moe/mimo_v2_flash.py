"""MiMo-V2-Flash: short windows with sinks, and values that are narrower than the keys."""

from functools import partial
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings, share
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ExpertCount,
    HeadSize,
    respelled,
    with_defaults,
)
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.models.dense.llama import FeedForward, Llama, Mixer
from ritorno.models.dense.sliding import KINDS, SlidingConfig, with_ropes
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import DeepseekMoeConfig


class MimoConfig(SlidingConfig, DeepseekMoeConfig):
    num_key_value_heads: Size = 4
    head_dim: Size = 192
    v_head_dim: HeadSize = 128
    swa_num_key_value_heads: Size | None = None
    swa_num_attention_heads: Size | None = None
    swa_head_dim: Size | None = None
    swa_v_head_dim: Size | None = None
    add_swa_attention_sink_bias: bool = True
    add_full_attention_sink_bias: bool = False
    attention_value_scale: Positive | None = 0.707
    attention_chunk_size: Size | None = None
    """It repeats the window's size, and cuts no chunks."""
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = 129
    intermediate_size: Size = 16_384
    moe_intermediate_size: Size = 2048
    n_routed_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8
    n_shared_experts: Literal[0] = 0

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(given, rms_norm_eps="layernorm_epsilon")
        if given.has("sliding_window_size"):  # Which does not count the token itself.
            given = given.replace(sliding_window=given.size("sliding_window_size") + 1)
        if pattern := given.get("hybrid_layer_pattern", list[Literal[0, 1]], []):
            given = with_defaults(given, layer_types=[KINDS[one] for one in pattern])
        share = {"partial_rotary_factor": given.unchecked("partial_rotary_factor")}
        full = {"rope_theta": given.get("rope_theta", Positive, 5e6), **share}
        sliding = {"rope_theta": given.get("swa_rope_theta", Positive, 1e4), **share}
        return super().respell(with_ropes(given, full, sliding))

    def check(self) -> None:
        super().check()
        for key in ("num_attention_heads", "head_dim", "v_head_dim"):
            is_same = getattr(self, f"swa_{key}") in (None, getattr(self, key))
            self.require(is_same, f"swa_{key}", f"it must equal {key}")
        heads, kv_heads = self.num_attention_heads, self._sliding_kv_heads
        rule = f"sliding layers have {kv_heads} KV heads"
        self.require(heads % kv_heads == 0, "num_attention_heads", rule)

    @property
    def _sliding_kv_heads(self) -> int:
        return self.swa_num_key_value_heads or 2 * self.num_key_value_heads

    @property
    def usual_share(self) -> float:
        return 0.334

    def kind(self, layer: int) -> str:
        if layer == self.num_hidden_layers:
            return "sliding_attention"
        if self.layer_types is None:
            return KINDS[layer > 0 and (layer + 1) % 6 > 0]
        return super().kind(layer)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        slides = self.kind(layer) == "sliding_attention"
        spec = AttentionSpec(
            self.num_attention_heads,
            self._sliding_kv_heads if slides else self.num_key_value_heads,
            self.head_dim,
            qkv_bias=self.attention_bias,
            window=self.window(layer),
            skipped_keys=self.skipped_keys(layer),
            has_sinks=self.add_swa_attention_sink_bias
            if slides
            else self.add_full_attention_sink_bias,
            value_size=self.v_head_dim,
        )
        attention, scale = (
            Attention(blueprint, name, self.hidden_size, spec),
            self.attention_value_scale,
        )
        return lambda ops, *inputs: ops.scale(attention(ops, *inputs), scale or 1)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if layer == self.num_hidden_layers:
            return self.mlp(weights, name, self.intermediate_size, layer)
        return super().feed_forward(weights, name, layer)


def _mtp_head(config: MimoConfig, blueprint: Blueprint) -> MtpHead:
    """The first of the checkpoint's heads makes every draft."""
    name, parts = "model.mtp.layers.0", ("enorm", "hnorm", "eh_proj", "final_layernorm")
    names = MtpNames(*(f"{name}.{part}" for part in parts))
    layer = config.layer(blueprint, name, config.num_hidden_layers)
    rope = config.rotary_of(blueprint, "sliding_attention")
    return MtpHead(config, blueprint, names, partial(config.norm, blueprint.weights), [layer], rope)


_RENAMES = [
    (".sinks", ".attention_sink_bias"),
    ("mtp.layers.0.post_attention_layernorm", "mtp.layers.0.pre_mlp_layernorm"),
]
FAMILY = Family(MimoConfig, Llama, _mtp_head, renames=_RENAMES)


def _gguf_settings(header: Header) -> Settings:
    kinds, ropes = header.kinds(), header.ropes_by_kind()
    kv_heads = dict(zip(kinds, header.each_layer("attention.head_count_kv"), strict=True))
    names = (f"blk.{layer}.attn_sinks.weight" for layer in range(header.layers))
    sinks = {kind: name in header.file.tensors for kind, name in zip(kinds, names, strict=True)}
    turned = share(header.size("rope.dimension_count"), header.size("attention.key_length"))
    return header.grouped_experts() | {
        "layer_types": kinds,
        "mlp_layer_types": header.mlp_kinds(),
        "num_key_value_heads": kv_heads.get(KINDS[0], 1),
        "swa_num_key_value_heads": kv_heads.get(KINDS[1]),
        "add_full_attention_sink_bias": sinks.get(KINDS[0], False),
        "add_swa_attention_sink_bias": sinks.get(KINDS[1], False),
        "v_head_dim": header.size("attention.value_length"),
        "attention_value_scale": header.get("attention.value_scale", float, 1),
        "sliding_window_size": header.size("attention.sliding_window"),
        "norm_topk_prob": True,
        "rope_parameters": {
            kind: ropes[kind] | {"partial_rotary_factor": turned} for kind in KINDS
        },
    }


GGUF = Architecture("mimo_v2_flash", _gguf_settings)
