"""Mellum 2: Qwen3's experts and attention, with sliding windows."""

from functools import partial
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import (
    AttentionSpec,
)
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ExpertCount,
    respelled,
)
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.models.dense.llama import (
    FeedForward,
    Llama,
)
from ritorno.models.dense.sliding import SlidingConfig, with_ropes
from ritorno.models.family import Family


class MellumConfig(SlidingConfig):
    num_key_value_heads: Size = 4
    head_dim: Size = 128
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 1024
    attention_bias: bool = False
    intermediate_size: Size = 7168
    moe_intermediate_size: Size = 896
    num_experts: ExpertCount = 64
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = True
    mlp_layer_types: tuple[str, ...] | None = None
    num_mtp_layers: Count = 0
    mtp_layer_types: tuple[Literal["full_attention", "sliding_attention"]] = ("sliding_attention",)
    mtp_mlp_layer_types: tuple[Literal["dense", "sparse"]] = ("sparse",)

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(
            given, num_experts="num_local_experts", num_mtp_layers="num_nextn_predict_layers"
        )
        return super().respell(with_ropes(given, {"rope_theta": 5e5}, {"rope_theta": 1e4}))

    def kind(self, layer: int) -> str:
        return self.mtp_layer_types[0] if layer == self.num_hidden_layers else super().kind(layer)

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=self.window(layer),
            head_norm_epsilon=self.rms_norm_eps,
            skipped_keys=int(layer == self.num_hidden_layers),
        )

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        kinds = ["sparse"] * self.num_hidden_layers
        if self.mlp_layer_types is not None:
            kinds = self.layer_kinds("mlp_layer_types", ("dense", "sparse"))
        if [*kinds, *self.mtp_mlp_layer_types][layer] == "dense":
            return super().feed_forward(weights, name, layer)
        self.require(self.num_experts, "num_experts", f"layer {layer} has experts")
        self.require_top_k("num_experts_per_tok", self.num_experts)
        spec = ExpertsSpec(
            self.num_experts, self.hidden_size, self.moe_intermediate_size, self.activation
        )
        return Experts(
            weights, name, spec, RouterSpec(self.num_experts_per_tok, self.norm_topk_prob)
        )


def _mtp_head(config: MellumConfig, blueprint: Blueprint) -> MtpHead:
    config.require(config.num_mtp_layers, "num_mtp_layers", "the method mtp needs an MTP head")
    names = MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    layer = config.layer(blueprint, "mtp.layers.0", config.num_hidden_layers)
    rope = config.rotary_of(blueprint, config.mtp_layer_types[0])
    return MtpHead(config, blueprint, names, partial(config.norm, blueprint.weights), [layer], rope)


FAMILY = Family(MellumConfig, Llama, _mtp_head)


def _gguf_settings(header: Header) -> Settings:
    return {
        "num_experts": header.size("expert_count"),
        "norm_topk_prob": header.keys.flag("expert_weights_norm", True),
        "rope_parameters": header.ropes_by_kind(shares_base=True),
        "layer_types": header.kinds_by_period(-1),
    }


GGUF = Architecture("mellum", _gguf_settings)
