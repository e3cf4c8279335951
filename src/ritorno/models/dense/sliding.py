"""What the families share whose full and sliding layers turn differently."""

from typing import Any

from ritorno.checkpoint.model_config import ModelConfig, Size
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    RopeByKind,
    rope_by_kind,
)
from ritorno.layers.rope import Rope, rope_of_kind
from ritorno.models.dense.llama import (
    LlamaCloneConfig,
)

KINDS = ("full_attention", "sliding_attention")


class SlidingConfig(LlamaCloneConfig):
    """With no `layer_types`, every layer is full."""

    layer_types: tuple[str, ...] | None = None
    sliding_window: Size | None = None
    ropes: RopeByKind

    @property
    def usual_share(self) -> float | None:
        """Of a head, the part that turns unless the config says, if the family lets it say."""
        return None

    def kind(self, layer: int) -> str:
        if self.layer_types is None:
            return "full_attention"
        return self.layer_kinds("layer_types", KINDS)[layer]

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.kind(layer) == "sliding_attention" else None

    def rotary_of(self, blueprint: Blueprint, kind: str) -> Rope:
        return rope_of_kind(blueprint, self, self.ropes, kind, self.usual_share)

    def rotaries(self, blueprint: Blueprint) -> list[Rope]:
        kinds = [*map(self.kind, range(self.num_hidden_layers))]
        ropes = {kind: self.rotary_of(blueprint, kind) for kind in dict.fromkeys(kinds)}
        return [ropes[kind] for kind in kinds]


def with_ropes(given: ModelConfig, full: dict[str, Any], sliding: dict[str, Any]) -> ModelConfig:
    """Gather `ropes`, given each kind's defaults."""
    ropes = rope_by_kind(given, full, sliding)
    return given.replace(ropes=ropes, rope_parameters=None, rope_scaling=None)
