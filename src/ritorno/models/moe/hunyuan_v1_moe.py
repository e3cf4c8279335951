"""Hunyuan-A13B: experts beside a shared one, and heads that are normalised after they turn."""

from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import DType
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.configs import ExpertCount
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.models.dense.llama import FeedForward, Llama, LlamaCloneConfig
from ritorno.models.family import Family


class HunyuanConfig(LlamaCloneConfig):
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    num_experts: ExpertCount = 1
    moe_topk: Size = 1
    use_cla: Literal[False] = False
    use_mla: Literal[False] = False
    use_qk_norm: Literal[True] = True

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        if isinstance(listed := given.get("moe_topk", list[int] | int, 1), list):
            if len(each := {*listed}) != 1:
                raise CheckpointError("moe_topk must be the same in all the layers")
            given = given.replace(moe_topk=each.pop())
        given = super().respell(given)
        rope = given.section("rope")
        if rope.unchecked("rope_type") == "dynamic" and rope.has("alpha"):
            size = given.size(
                "head_dim", given.size("hidden_size") // given.size("num_attention_heads")
            )
            stretch = rope.get("alpha", Positive) ** (size / max(size - 2, 1))
            rope = ModelConfig({"rope_theta": rope.get("rope_theta", Positive, 1e4) * stretch})
        return given.replace(rope=rope)

    def attention(self, layer: int) -> AttentionSpec:
        bias, epsilon = self.attention_bias, self.rms_norm_eps
        return AttentionSpec(*self.heads, bias, bias, None, epsilon, "after turning")

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        self.require_top_k("moe_topk", self.num_experts)
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        spec, routing = ExpertsSpec(*sizes, self.activation), RouterSpec(self.moe_topk)
        experts = Experts(weights, name, spec, routing, router_dtype=DType.FLOAT32)
        shared = super().feed_forward(weights, f"{name}.shared_mlp", layer)
        return lambda ops, source: ops.add(shared(ops, source), experts(ops, source))


_RENAMES = [
    ("mlp.gate.weight", "mlp.gate.wg.weight"),
    (".q_norm.", ".query_layernorm."),
    (".k_norm.", ".key_layernorm."),
]
FAMILY = Family(HunyuanConfig, Llama, renames=_RENAMES)


def _gguf_settings(header: Header) -> Settings:
    return header.take(num_experts="expert_count", moe_topk="expert_used_count")


_GGUF_NAMES = {r"mlp\.shared_mlp\.(gate|up|down)_proj": r"ffn_\1_shexp"}
GGUF = Architecture("hunyuan_v1_moe", _gguf_settings, names=_GGUF_NAMES)
