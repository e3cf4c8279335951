"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.model_config import Size
from ritorno.layers.attention import AttentionSpec
from ritorno.models.dense.llama import Llama
from ritorno.models.family import Family
from ritorno.models.qwen.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config):
    head_dim: Size = 128
    attention_bias: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=self.window(layer),
            head_norm_epsilon=self.rms_norm_eps,
        )


FAMILY = Family(Qwen3Config, Llama)


GGUF = Architecture("qwen3")
