"""Grouped-query attention with rotary positions over the paged cache."""

from dataclasses import dataclass

from ritorno.backends.buffers import Buffer, CacheShape, KVCache
from ritorno.backends.launches import HeadNorms
from ritorno.backends.ops import MAX_HEAD_SIZE, Ops
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.projection import Projection
from ritorno.layers.step_inputs import StepInputs


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm_epsilon: float | None = None
    """Set if each query and key head is normalised before it is rotated."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise CheckpointError(
                f"{self.heads} heads do not divide among {self.kv_heads} KV heads"
            )
        if self.head_size % 2 or not 0 < self.head_size <= MAX_HEAD_SIZE:
            raise CheckpointError(
                f"the head size is {self.head_size}; it must be even and at most {MAX_HEAD_SIZE}"
            )


class Attention:
    def __init__(
        self, weights: Weights, name: str, hidden: int, spec: AttentionSpec, window: int | None
    ) -> None:
        size = spec.head_size
        parts = {
            f"{name}.q_proj": spec.heads * size,
            f"{name}.k_proj": spec.kv_heads * size,
            f"{name}.v_proj": spec.kv_heads * size,
        }
        self.cache_shape = CacheShape(spec.kv_heads, size)
        self._qkv = Projection(weights, parts, hidden, spec.qkv_bias)
        self.output = Projection(
            weights, {f"{name}.o_proj": hidden}, spec.heads * size, spec.output_bias
        )
        self._scale: float = size**-0.5
        self._window = window
        self._norms = None
        if spec.head_norm_epsilon is not None:
            self._norms = HeadNorms(
                weights.vector({f"{name}.q_norm.weight": size}),
                weights.vector({f"{name}.k_norm.weight": size}),
                spec.head_norm_epsilon,
            )

    def attend(
        self, ops: Ops, source: Buffer, angles: Buffer, step: StepInputs, cache: KVCache
    ) -> Buffer:
        """The heads' outputs, before the `output` projection."""
        queries = ops.rope_and_cache(self._qkv(ops, source), angles, step.slots, cache, self._norms)
        return ops.paged_attention(queries, step.sequences, cache, self._scale, self._window)
