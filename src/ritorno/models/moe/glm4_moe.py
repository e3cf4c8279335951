"""GLM-4.5 to 4.7: DeepSeek's experts and MTP head, with plain attention that turns half a head."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Positive, Size
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ExpertCount
from ritorno.layers.rope import Rope
from ritorno.models.dense.llama import Llama
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import DeepseekMoeConfig, mtp_head


class GlmConfig(DeepseekMoeConfig):
    num_key_value_heads: Size = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    intermediate_size: Size = 10_944
    moe_intermediate_size: Size = 1408
    n_routed_experts: ExpertCount = 128
    num_experts_per_tok: Size = 8
    use_qk_norm: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            head_norm_epsilon=self.rms_norm_eps if self.use_qk_norm else None,
            skipped_keys=self.skipped_keys(layer),
        )

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, partial_factor=0.5)


FAMILY = Family(GlmConfig, Llama, mtp_head)


def _gguf_settings(header: Header) -> Settings:
    own = {"use_qk_norm": header.file.has("attn_q_norm"), "rope_parameters": header.partial_rope()}
    return header.grouped_experts() | own


GGUF = Architecture("glm4_moe", _gguf_settings)
