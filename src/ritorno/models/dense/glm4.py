"""GLM-4-0414 and GLM-Z1: a norm after each branch too, and half of each head turns."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.mlp import fused_mlp
from ritorno.layers.rope import Rope
from ritorno.models.dense.llama import (
    FeedForward,
    Llama,
    LlamaCloneConfig,
    Mixer,
)
from ritorno.models.family import Family


class Glm4Config(LlamaCloneConfig):
    num_key_value_heads: Size = 2
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1.5625e-7
    attention_bias: bool = True
    rope_interleave: bool = True

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads, qkv_bias=self.attention_bias, interleaved=self.rope_interleave
        )

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, partial_factor=0.5)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        mlp = fused_mlp(weights, name, self.hidden_size, self.intermediate_size, self.activation)
        norm = self.norm(weights, name.replace(".mlp", ".post_mlp_layernorm"))
        return lambda ops, source: norm(ops, mlp(ops, source))

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        attention = super().mixer(blueprint, name, layer)
        norm = self.norm(blueprint.weights, name.replace(".self_attn", ".post_self_attn_layernorm"))
        return lambda ops, *inputs: norm(ops, attention(ops, *inputs))


class _TextOnlyConfig(Glm4Config):
    head_dim: Size = 128


FAMILY = Family(_TextOnlyConfig, Llama)


def _gguf_settings(header: Header) -> Settings:
    """For GLM-4V the converter reorders queries and keys, so that halves turn together."""
    has_axes = any(header.get("rope.dimension_sections", list[int], []))
    return {"rope_parameters": header.partial_rope(), "rope_interleave": not has_axes}


_GGUF_NAMES = {
    "post_self_attn_layernorm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "post_mlp_layernorm": "post_ffw_norm",
}
GGUF = Architecture("glm4", _gguf_settings, names=_GGUF_NAMES)
