"""DeepSeek's multi-head latent attention, over a cache of one short key for each token.

The heads' keys and values are never made. Each head's query is taken into the latent space instead,
and what it attends is taken back out. Prefill does the same, so that it gives the bits of decoding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.ir.ops.rope import Rotation
from ritorno.ir.ops.select_keys import Selection
from ritorno.layers.attention import QueryGrowth
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.caches import latent_cache
from ritorno.layers.linear import linear, linear_of
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs

_INNER_EPSILON = 1e-6  # Whatever the config says of the other norms.


@dataclass(frozen=True)
class LatentSpec:
    hidden: int
    heads: int
    query_rank: int | None
    latent_size: int
    still_size: int
    """Of a head's query, the dimensions that do not turn."""
    turned_size: int
    value_size: int
    scale: float
    bias: bool
    interleaved: bool
    skipped_keys: int = 0
    growth: QueryGrowth | None = None
    has_head_gates: bool = False


Index = Callable[[Ops, Buffer, Buffer, StepInputs, Buffer], Selection]
"""Picks the keys to attend to, from the layer's input, its low-rank queries and the angles."""


class LatentAttention:
    def __init__(
        self, blueprint: Blueprint, name: str, spec: LatentSpec, index: Index | None = None
    ) -> None:
        self._index = index
        weights, heads, latent, self._spec = blueprint.weights, spec.heads, spec.latent_size, spec
        still, turned, rank = spec.still_size, spec.turned_size, spec.query_rank
        inputs = {f"{name}.kv_a_proj_with_mqa": latent + turned}
        if rank:
            inputs[f"{name}.q_a_proj"] = rank
        self._down = linear(weights, inputs, spec.hidden, spec.bias)
        self._query_norm = (
            RmsNorm(weights, f"{name}.q_a_layernorm", rank, _INNER_EPSILON) if rank else None
        )
        queries = Tensor(
            f"{name}.{'q_b_proj' if rank else 'q_proj'}.weight",
            (heads * (still + turned), rank or spec.hidden),
        )
        self._queries = linear_of(weights, queries.split(still, turned))
        self._latent_norm = RmsNorm(weights, f"{name}.kv_a_layernorm", latent, _INNER_EPSILON)
        both = Tensor(f"{name}.kv_b_proj.weight", (heads * (still + spec.value_size), latent))
        keys, values = both.split(still, spec.value_size)
        keys = replace(keys, transposed_rows=still)
        if weights.has(f"{name}.k_b_proj.weight"):  # Saved apart, as they are used.
            keys = Tensor(f"{name}.k_b_proj.weight", (heads, latent, still))
            values = Tensor(f"{name}.v_b_proj.weight", (heads, spec.value_size, latent))
        with weights.at_least_8_bits():
            self._into_latent, self._out_of_latent = (
                weights.matrix(MatrixSpec((tensor,), experts=heads, has_expert_per_head=True))
                for tensor in (keys, values)
            )
        blueprint.add_heads(1, heads)
        self._cache = blueprint.add_cache(latent_cache(latent + turned, latent))
        outputs = {f"{name}.o_proj": spec.hidden}
        self._output = linear(weights, outputs, heads * spec.value_size, spec.bias)
        gates = {f"{name}.g_proj": heads}
        self._gates = linear(weights, gates, spec.hidden) if spec.has_head_gates else None

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        spec = self._spec
        heads, size = spec.heads, spec.turned_size

        def turn(part: Buffer) -> Buffer:
            return ops.rope(part, Rotation(angles, spec.interleaved), size) if angles else part

        widths = spec.latent_size, size, spec.query_rank or 0
        latent, turned_key, low_rank = self._down(ops, source).split_columns(*widths)
        turned_key = turn(turned_key)
        step.store_kv(ops, self._cache, ops.concatenate(self._latent_norm(ops, latent), turned_key))

        low_rank = self._query_norm(ops, low_rank) if self._query_norm else source
        queries = self._queries(ops, low_rank)
        queries = spec.growth(ops, queries, step) if spec.growth else queries
        still, turned = queries.split_columns(heads * spec.still_size, heads * size)
        absorbed = ops.grouped_linear(still, None, self._into_latent)
        queries = ops.concatenate(absorbed, turn(turned), heads)
        selected = (
            self._index(ops, source, low_rank, step, angles) if self._index and angles else None
        )
        visible = Visibility(skipped_keys=spec.skipped_keys, selected=selected)
        attended = step.attend(ops, self._cache, queries, spec.scale, visible)
        values = ops.grouped_linear(attended, None, self._out_of_latent)
        if self._gates:
            values = ops.multiply(
                values, ops.activate(self._gates(ops, source), Activation.SIGMOID)
            )
        return self._output(ops, values)
