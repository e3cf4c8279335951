"""Seed-OSS: Llama, with a setting of its own for the bias after attention."""

from dataclasses import replace

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.model_config import Size
from ritorno.layers.attention import AttentionSpec
from ritorno.models.dense.llama import Llama, LlamaConfig
from ritorno.models.family import Family


class SeedOssConfig(LlamaConfig):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 524_288
    attention_bias: bool = True
    attention_out_bias: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), output_bias=self.attention_out_bias)


FAMILY = Family(SeedOssConfig, Llama)
GGUF = Architecture(
    "seed_oss", lambda header: {"attention_out_bias": header.file.has(r"attn_output\.bias")}
)
