"""Qwen3 with experts in place of some or all of its MLPs."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.configs import ExpertCount
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.models.dense.llama import FeedForward, Llama
from ritorno.models.family import Family
from ritorno.models.qwen.qwen3 import Qwen3Config


class Qwen3MoeConfig(Qwen3Config):
    intermediate_size: Size = 6144
    moe_intermediate_size: Size = 768
    num_experts: ExpertCount = 128
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        experts = given.values.get(
            "num_experts" if given.has("num_experts") else "num_local_experts"
        )
        head_size = given.size("hidden_size") // given.size("num_attention_heads")
        return super().respell(
            given.replace(num_experts=experts, head_dim=given.size("head_dim", head_size))
        )

    def check(self) -> None:
        super().check()
        self.require_top_k("num_experts_per_tok", self.num_experts)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        is_dense = layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return super().feed_forward(weights, name, layer)
        sizes = self.hidden_size, self.moe_intermediate_size
        spec = ExpertsSpec(self.num_experts, *sizes, self.activation)
        return Experts(
            weights, name, spec, RouterSpec(self.num_experts_per_tok, self.norm_topk_prob)
        )


FAMILY = Family(Qwen3MoeConfig, Llama)


def _gguf_settings(header: Header) -> Settings:
    return header.take(num_experts="expert_count") | {"norm_topk_prob": True}


GGUF = Architecture("qwen3_moe", _gguf_settings)
