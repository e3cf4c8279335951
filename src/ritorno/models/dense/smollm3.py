"""SmolLM3: Llama, with no rotation in every fourth layer."""

from dataclasses import replace

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Positive, Size
from ritorno.layers.attention import (
    AttentionSpec,
)
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.rope import Rope
from ritorno.models.dense.llama import (
    Llama,
    LlamaCloneConfig,
    LlamaConfig,
)
from ritorno.models.dense.sliding import KINDS
from ritorno.models.family import Family


class SomeTurnConfig(LlamaCloneConfig):
    no_rope_layers: tuple[int, ...] = ()
    """Despite its name, it has 1 for a layer that turns."""
    no_rope_layer_interval: Size = 4

    def turns(self, layer: int) -> bool:
        if not self.no_rope_layers:
            return (layer + 1) % self.no_rope_layer_interval > 0
        layers = self.num_hidden_layers
        self.require(
            len(self.no_rope_layers) >= layers, "no_rope_layers", f"there are {layers} layers"
        )
        return bool(self.no_rope_layers[layer])

    def rotaries(self, blueprint: Blueprint) -> list[Rope | None]:
        rope = self.rotary(blueprint)
        return [rope if self.turns(layer) else None for layer in range(self.num_hidden_layers)]


class SmolLm3Config(SomeTurnConfig, LlamaConfig):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    rope_theta: Positive = 2e6
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: tuple[str, ...] | None = None

    def attention(self, layer: int) -> AttentionSpec:
        slides = self.use_sliding_window and not self.turns(layer)
        if self.layer_types is not None:
            slides = self.layer_kinds("layer_types", KINDS)[layer] == "sliding_attention"
        return replace(super().attention(layer), window=self.sliding_window if slides else None)


FAMILY = Family(SmolLm3Config, Llama)


def turning_layers(header: Header) -> Settings:
    key = "attention.rope_pattern"
    return {"no_rope_layers": [*map(int, header.each_layer(key))] if header.keys.has(key) else []}


GGUF = Architecture("smollm3", turning_layers, pairs_neighbours=True)
