"""Llama 4: mostly attention within chunks, and one expert for a token beside a shared one."""

from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import (
    Attention,
    AttentionSpec,
    QueryGrowth,
    SharpeningAttention,
)
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ExpertCount,
    text_settings,
)
from ritorno.layers.experts import ExpertMlps, ExpertsSpec, Router
from ritorno.layers.linear import exact_linear
from ritorno.layers.mlp import gated_mlp
from ritorno.models.dense.llama import (
    FeedForward,
    Llama,
    Mixer,
    gguf_rope,
)
from ritorno.models.dense.smollm3 import SomeTurnConfig, turning_layers
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import LLAVA_NAMES


class Llama4Config(SomeTurnConfig):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 5e5
    attention_bias: bool = False
    use_qk_norm: bool = True
    attention_chunk_size: Size | None = 8192
    layer_types: tuple[str, ...] | None = None
    attn_temperature_tuning: bool | Count = True
    floor_scale: Size = 8192
    attn_scale: float = 0.1
    intermediate_size_mlp: Size = 16_384
    num_local_experts: ExpertCount = 16
    num_experts_per_tok: Literal[1] = 1
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: Size = 1

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return super().respell(text_settings(given))

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        is_chunked = turns = self.turns(layer)
        if self.layer_types is not None:
            kinds = self.layer_kinds("layer_types", ("chunked_attention", "full_attention"))
            is_chunked = kinds[layer] == "chunked_attention"
        chunk = self.attention_chunk_size if is_chunked else None
        spec = AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=chunk,
            is_chunked=bool(chunk),
            # A norm with no weights gives the same before the rotation as after it.
            head_norm_epsilon=self.rms_norm_eps if self.use_qk_norm and turns else None,
            norms="weightless",
            interleaved=True,
        )
        if turns or not self.attn_temperature_tuning:
            return Attention(blueprint, name, self.hidden_size, spec)
        growth = QueryGrowth(self.floor_scale, self.attn_scale, offset=1)
        return SharpeningAttention(blueprint, name, self.hidden_size, spec, growth)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        name, hidden, count = (
            name.replace(".mlp", ".feed_forward"),
            self.hidden_size,
            self.num_local_experts,
        )
        is_dense = (
            (layer + 1) % self.interleave_moe_layer_step
            if self.moe_layers is None
            else layer not in self.moe_layers
        )
        if is_dense:
            return gated_mlp(weights, name, hidden, self.intermediate_size_mlp, self.activation)
        self.require(count, "num_local_experts", f"layer {layer} has experts")
        logits = exact_linear(weights, Tensor(f"{name}.router.weight", (count, hidden)))
        router = Router(logits, RouterSpec(1, renormalize=False, is_sigmoid=True))
        spec = ExpertsSpec(
            count, hidden, self.intermediate_size, self.activation, has_inputs_first=True
        )
        experts = ExpertMlps(weights, f"{name}.experts", spec)
        shared = gated_mlp(weights, f"{name}.shared_expert", hidden, spec.inner, self.activation)

        def run(ops: Ops, source: Buffer) -> Buffer:
            routing = router(ops, source)
            weighed = ops.combine_experts(source, routing)  # The weight is on the expert's input.
            return ops.add(experts.each(ops, weighed, routing), shared(ops, source))

        return run


FAMILY = Family(Llama4Config, Llama, renames=LLAVA_NAMES)


def _gguf_settings(header: Header) -> Settings:
    experts, is_chunked = (
        header.size("expert_count"),
        header.get("attention.sliding_window", Count, 1),
    )
    kinds = header.mlp_kinds()
    return (turning_layers(header) if is_chunked else {"no_rope_layers": [1] * header.layers}) | {
        "attention_chunk_size": 8192 if is_chunked else None,
        "intermediate_size": header.size("expert_feed_forward_length"),
        "intermediate_size_mlp": header.size("feed_forward_length"),
        "num_local_experts": experts,
        "moe_layers": [layer for layer, kind in enumerate(kinds) if kind == "sparse"],
        "rope_parameters": gguf_rope(header),
        "use_qk_norm": experts != _MAVERICK_EXPERTS,
    }


_MAVERICK_EXPERTS = 128  # The files do not say that it has no norms for its heads.
GGUF = Architecture("llama4_text", _gguf_settings, names={r"feed_forward\.router": "ffn_gate_inp"})
