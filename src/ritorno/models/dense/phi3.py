"""Phi-3, 3.5 and 4: Llama with fused projections, LongRoPE, and perhaps a partial rotation."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.layers.attention import AttentionHeads, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import rope_settings
from ritorno.layers.linear import linear
from ritorno.layers.mlp import fused_mlp
from ritorno.layers.rope import Rope
from ritorno.models.dense.llama import FeedForward, Llama, LlamaCloneConfig, Mixer
from ritorno.models.family import Family


class Phi3Config(LlamaCloneConfig):
    max_position_embeddings: Size = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        trained = given.size("original_max_position_embeddings", 4096)
        rope = rope_settings(given.replace(original_max_position_embeddings=trained))
        if rope.values.get("rope_type") in ("su", "yarn"):  # LongRoPE's earlier names.
            rope = rope.replace(rope_type="longrope")
        return given.replace(rope=rope)

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, partial_factor=1)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        weights, hidden = blueprint.weights, self.hidden_size
        spec = AttentionSpec(*self.heads, window=self.sliding_window)
        qkv = linear(weights, {f"{name}.qkv_proj": sum(spec.widths)}, hidden)
        heads = AttentionHeads(blueprint, name, spec)
        output = linear(weights, {f"{name}.o_proj": hidden}, spec.widths[0])
        return lambda ops, source, step, angles: output(
            ops, heads(ops, qkv(ops, source), step, angles)
        )

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        return fused_mlp(weights, name, self.hidden_size, self.intermediate_size, self.activation)


FAMILY = Family(Phi3Config, Llama)


def _gguf_settings(header: Header) -> Settings:
    rope = header.partial_rope()
    if header.file.has("^rope_factors_long"):
        rope |= {f"{end}_factor": header.floats(f"rope_factors_{end}") for end in ("short", "long")}
        rope |= header.take(attention_factor="rope.scaling.attn_factor") | {"rope_type": "longrope"}
    return {"rope_parameters": rope}


GGUF = Architecture("phi3", _gguf_settings)
