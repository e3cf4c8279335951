"""What a model is built from, and where its layers declare the memory that they keep."""

from dataclasses import dataclass, field

from ritorno.backends.buffers import CacheShape
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights


@dataclass(frozen=True)
class Blueprint:
    weights: Weights
    image_settings: ModelConfig | None = None
    """None if the model is to be built without its encoder."""
    draft_tokens: int = 0
    """The most that a sequence has in a step."""
    caches: list[CacheShape] = field(default_factory=list)
    states: list[int] = field(default_factory=list)
    """The float32 values that each recurrent op keeps for a sequence."""

    def add_cache(self, shape: CacheShape) -> int:
        self.caches.append(shape)
        return len(self.caches) - 1

    def add_state(self, floats: int) -> int:
        self.states.append(floats)
        return len(self.states) - 1
