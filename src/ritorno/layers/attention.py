"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass

from ritorno.backends.buffers import Buffer, CacheShape
from ritorno.backends.launches import HeadNorms
from ritorno.backends.ops import MAX_HEAD_SIZE, Ops
from ritorno.core.errors import CheckpointError
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.projection import Projection
from ritorno.layers.step_inputs import Pass


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm_epsilon: float | None = None
    """Set if each query and key head is normalised before it is rotated."""
    scale: float | None = None
    """Of the scores, in place of one over the root of the head size."""
    interleaved: bool = False
    """Whether rotation pairs neighbours, not a head's two halves."""
    skipped_keys: int = 0
    """The first positions, which the layer never computes."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise CheckpointError(
                f"{self.heads} heads do not divide among {self.kv_heads} KV heads"
            )
        if self.head_size % 2 or not 0 < self.head_size <= MAX_HEAD_SIZE:
            raise CheckpointError(
                f"the head size is {self.head_size}; it must be even and at most {MAX_HEAD_SIZE}"
            )

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.kv_heads * self.head_size
        return self.heads * self.head_size, keys, keys


class Attention:
    def __init__(
        self,
        blueprint: Blueprint,
        name: str,
        hidden: int,
        spec: AttentionSpec,
        window: int | None = None,
        inputs: int | None = None,
    ) -> None:
        """`inputs` is the width that it reads, if that is not `hidden`."""
        weights, size = blueprint.weights, spec.head_size
        parts = {
            f"{name}.{part}_proj": width for part, width in zip("qkv", spec.widths, strict=True)
        }
        self.qkv = Projection(weights, parts, inputs or hidden, spec.qkv_bias)
        self.output = Projection(
            weights, {f"{name}.o_proj": hidden}, spec.heads * size, spec.output_bias
        )
        self._cache = blueprint.add_cache(CacheShape(spec.kv_heads, size))
        self._scale: float = spec.scale or size**-0.5
        self._spec, self._window = spec, window
        self._norms = None
        if spec.head_norm_epsilon is not None:
            self._norms = HeadNorms(
                weights.vector({f"{name}.q_norm.weight": size}),
                weights.vector({f"{name}.k_norm.weight": size}),
                spec.head_norm_epsilon,
            )

    def mix(self, ops: Ops, source: Buffer, current: Pass) -> Buffer:
        return self.attend(ops, self.qkv(ops, source), current)

    def attend(self, ops: Ops, projected: Buffer, current: Pass) -> Buffer:
        step = current.step
        cache = step.caches[self._cache]
        queries = ops.rope_and_cache(
            projected, current.angles, step.slots, cache, self._norms, self._spec.interleaved
        )
        return ops.paged_attention(
            queries, step.sequences, cache, self._scale, self._window, self._spec.skipped_keys
        )
