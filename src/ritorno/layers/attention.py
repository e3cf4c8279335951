"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass
from typing import Literal

from ritorno.checkpoint.tensors import Tensor
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.ir.ops.rope import Rotation
from ritorno.ir.ops.select_keys import Selection
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.caches import KvSpec, full_cache, shared_cache, window_cache
from ritorno.layers.configs import RopeConfig
from ritorno.layers.linear import linear
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    window: int | None = None
    head_norm_epsilon: float | None = None
    """Set if queries and keys are normalised, which as a rule is before they turn."""
    norms: Literal["plain", "zero-centered", "weightless", "across heads", "after turning"] = (
        "plain"
    )
    scale: float | None = None
    """Of the scores, in place of one over the root of the head size."""
    interleaved: bool = False
    """Whether rotation pairs neighbours, not a head's two halves."""
    skipped_keys: int = 0
    """The first positions, which the layer never computes."""
    has_sinks: bool = False
    sees_whole_images: bool = False
    """Whether an image's tokens see those after them too."""
    is_chunked: bool = False
    """Whether the window starts at a multiple of its length, and does not slide."""
    score_cap: float = 0
    value_size: int = 0
    """If it is not `head_size`."""

    @property
    def outputs(self) -> int:
        return self.heads * (self.value_size or self.head_size)

    @property
    def widths(self) -> tuple[int, int, int]:
        """The columns of the queries, the keys and the values."""
        values = self.kv_heads * (self.value_size or self.head_size)
        return self.heads * self.head_size, self.kv_heads * self.head_size, values


@dataclass(frozen=True)
class QueryGrowth:
    period: int
    rate: float
    offset: int = 0

    @classmethod
    def of(cls, rope: RopeConfig) -> "QueryGrowth | None":
        if not rope.llama_4_scaling_beta:
            return None
        period = rope.original_max_position_embeddings or 0
        rope.require(period, "original_max_position_embeddings", "llama_4_scaling_beta needs it")
        return cls(period, rope.llama_4_scaling_beta)

    def __call__(self, ops: Ops, queries: Buffer, step: StepInputs) -> Buffer:
        scales = ops.position_scales(step.positions, self.period, self.rate, self.offset)
        return ops.multiply(queries, scales)


class AttentionHeads:
    """Everything between an attention layer's projections."""

    def __init__(
        self, blueprint: Blueprint, name: str, spec: AttentionSpec, owner: KvSpec | None = None
    ) -> None:
        """With an `owner`, it has no keys or values of its own, and reads that layer's."""
        self.spec, size, weights = spec, spec.head_size, blueprint.weights
        shape, window = (spec.kv_heads, size, spec.value_size or size), spec.window
        cache = window_cache(*shape, window) if window else full_cache(*shape)
        blueprint.add_heads(spec.kv_heads, spec.heads)
        self.cache = blueprint.add_cache(shared_cache(owner) if owner else cache)
        self._norms = {
            part: RmsNorm(
                weights,
                None if spec.norms == "weightless" else f"{name}.{part}_norm",
                width if spec.norms == "across heads" else size,
                epsilon,
                spec.norms == "zero-centered",
            )
            for part, width in zip("q" if owner else "qk", spec.widths, strict=False)
            if (epsilon := spec.head_norm_epsilon)
        }
        sinks = Tensor(f"{name}.sinks", (spec.heads,))
        self._sinks = weights.vector(sinks) if spec.has_sinks else None

    def __call__(
        self,
        ops: Ops,
        projected: Buffer,
        step: StepInputs,
        angles: Buffer | None,
        selected: Selection | None = None,
    ) -> Buffer:
        """A row of `projected` is the queries, the keys and the values."""
        queries, keys, values = projected.split_columns(*self.spec.widths)
        queries = self.turn(ops, "q", queries, angles)
        step.store_kv(ops, self.cache, self.turn(ops, "k", keys, angles), values)
        skipped = self.spec.skipped_keys
        visible = Visibility(skipped_keys=skipped, selected=selected) if selected else None
        return self.attend(ops, queries, step, visible)

    def turn(self, ops: Ops, part: str, heads: Buffer, angles: Buffer | None) -> Buffer:
        """Normalise and rotate the queries, "q", or the keys, "k"."""
        spec = self.spec
        norm = self._norms.get(part)
        rotation = Rotation(angles, spec.interleaved) if angles else None
        if rotation and spec.norms == "after turning":
            heads, rotation = ops.rope(heads, rotation, spec.head_size), None
        if norm:
            groups = 1 if spec.norms == "across heads" else heads.columns // spec.head_size
            heads = norm(ops, heads, groups)
        return ops.rope(heads, rotation, spec.head_size) if rotation else heads

    def attend(
        self, ops: Ops, queries: Buffer, step: StepInputs, visible: Visibility | None = None
    ) -> Buffer:
        spec = self.spec
        later_keys = step.later_image_tokens if spec.sees_whole_images else None
        visible = visible or Visibility(
            is_chunked=spec.is_chunked, skipped_keys=spec.skipped_keys, later_keys=later_keys
        )
        scale = spec.scale or spec.head_size**-0.5
        return step.attend(ops, self.cache, queries, scale, visible, self._sinks, spec.score_cap)


class Attention:
    def __init__(
        self,
        blueprint: Blueprint,
        name: str,
        hidden: int,
        spec: AttentionSpec,
        inputs: int | None = None,
    ) -> None:
        """`inputs` is the width that it reads, if that is not `hidden`."""
        weights, widths = blueprint.weights, spec.widths
        parts = {f"{name}.{part}_proj": width for part, width in zip("qkv", widths, strict=True)}
        self.qkv = linear(weights, parts, inputs or hidden, spec.qkv_bias)
        self.heads = AttentionHeads(blueprint, name, spec)
        self.output = linear(weights, {f"{name}.o_proj": hidden}, spec.outputs, spec.output_bias)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        return self.output(ops, self.heads(ops, self.qkv(ops, source), step, angles))


class GatedAttention(Attention):
    """A function of the input weighs what is attended, column by column or head by head."""

    def __init__(
        self,
        blueprint: Blueprint,
        name: str,
        hidden: int,
        spec: AttentionSpec,
        gates: int,
        gate_name: str = "gate_proj",
        activation: Activation = Activation.SIGMOID,
    ) -> None:
        super().__init__(blueprint, name, hidden, spec)
        self._gate = linear(blueprint.weights, {f"{name}.{gate_name}": gates}, hidden)
        self._activation = activation

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        attended = self.heads(ops, self.qkv(ops, source), step, angles)
        gate = ops.activate(self._gate(ops, source), self._activation)
        return self.output(ops, ops.multiply(attended, gate))


class SharpeningAttention(Attention):
    """Its queries grow with the logarithm of their position, so that long contexts stay sharp."""

    def __init__(
        self, blueprint: Blueprint, name: str, hidden: int, spec: AttentionSpec, growth: QueryGrowth
    ) -> None:
        super().__init__(blueprint, name, hidden, spec)
        self._growth = growth

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        heads = self.heads
        queries, keys, values = self.qkv(ops, source).split_columns(*heads.spec.widths)
        queries = heads.turn(ops, "q", self._growth(ops, queries, step), angles)
        step.store_kv(ops, heads.cache, heads.turn(ops, "k", keys, angles), values)
        return self.output(ops, heads.attend(ops, queries, step))
