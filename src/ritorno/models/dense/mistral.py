"""Mistral: Llama with a sliding window on every layer."""

from ritorno.checkpoint.model_config import Size
from ritorno.layers.attention import AttentionSpec
from ritorno.models.dense.llama import Llama, LlamaCloneConfig
from ritorno.models.family import Family


class MistralConfig(LlamaCloneConfig):
    sliding_window: Size | None = 4096

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(*self.heads, window=self.sliding_window)


FAMILY = Family(MistralConfig, Llama)
