"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window on the later layers if asked."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.model_config import Count
from ritorno.layers.attention import AttentionSpec
from ritorno.models.dense.llama import Llama, LlamaCloneConfig
from ritorno.models.family import Family


class Qwen2Config(LlamaCloneConfig):
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28
    layer_types: tuple[str, ...] | None = None

    def window(self, layer: int) -> int | None:
        slides = layer >= self.max_window_layers
        if self.layer_types is not None:
            kinds = self.layer_kinds("layer_types", ("full_attention", "sliding_attention"))
            slides = kinds[layer] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(*self.heads, qkv_bias=True, window=self.window(layer))


FAMILY = Family(Qwen2Config, Llama)


GGUF = Architecture("qwen2")
