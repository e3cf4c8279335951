"""What a model is built from, and where its layers declare the memory that they keep."""

from dataclasses import dataclass, field

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import CacheShape
from ritorno.layers.caches import CrossSpec, KvSpec, PooledSpec, StateSpec


@dataclass
class Blueprint:
    weights: Weights
    image_settings: ModelConfig | None = None
    """None if the model is to be built without its vision encoder."""
    audio_settings: ModelConfig | None = None
    """The same for its audio encoder."""
    generation_settings: ModelConfig = field(default_factory=lambda: ModelConfig({}))
    draft_tokens: int = 0
    """The most that a sequence has in a step."""
    max_model_len: int | None = None
    """As the user gave it."""
    vocab_size: int | None = None
    """For a drafter: the target's, to which its embedding is padded or cut."""
    needs_logits: bool = True
    """False for a model that only pools, whose checkpoint may have no LM head."""
    short_rope_length: int | None = None
    """For LongRoPE, if a sequence can be longer: the most tokens that take the short factors."""
    caches: list[KvSpec] = field(default_factory=list)
    """A shared cache is not listed, since it takes no memory."""
    pooled: list[PooledSpec] = field(default_factory=list)
    has_shared_caches: bool = False
    states: list[StateSpec] = field(default_factory=list)
    cross_caches: list[CrossSpec] = field(default_factory=list)
    most_heads: int = 0

    def add_heads(self, groups: int, heads: int) -> int:
        """Note a layer's heads, which come in equal groups. Return how many this rank computes."""
        self.most_heads = max(self.most_heads, heads)
        return self.weights.place.own_heads(groups, heads)

    def add_cache(self, spec: KvSpec) -> KvSpec:
        if spec.owner:
            self.has_shared_caches = True
        else:
            self.caches.append(spec)
        return spec

    def add_pooled_cache(self, group_keys: int, size: int) -> PooledSpec:
        self.pooled.append(PooledSpec(group_keys, size))
        return self.pooled[-1]

    def add_state(self, floats: int) -> StateSpec:
        self.states.append(StateSpec(floats))
        return self.states[-1]

    def add_cross_cache(self, heads: int, head_size: int) -> CrossSpec:
        self.cross_caches.append(CrossSpec(CacheShape(heads, head_size, head_size)))
        return self.cross_caches[-1]
