"""DeepSeek's multi-head latent attention, over a cache of one short key for each token.

The heads' keys and values are never made. Each head's query is taken into the latent space instead,
and what it attends is taken back out. Prefill does the same, so that it gives the bits of decoding.
"""

from dataclasses import dataclass, replace

from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.ir.ops.rope import Rotation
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


class LatentAttention:
    def __init__(self, blueprint: Blueprint, name: str, spec: LatentSpec) -> None:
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

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        assert angles
        spec, rotation = self._spec, Rotation(angles, self._spec.interleaved)
        heads, size = spec.heads, spec.turned_size
        widths = spec.latent_size, size, spec.query_rank or 0
        latent, turned_key, low_rank = self._down(ops, source).split_columns(*widths)
        turned_key = ops.rope(turned_key, rotation, size)
        step.store_kv(ops, self._cache, ops.concatenate(self._latent_norm(ops, latent), turned_key))

        queries = self._queries(
            ops, self._query_norm(ops, low_rank) if self._query_norm else source
        )
        still, turned = queries.split_columns(heads * spec.still_size, heads * size)
        absorbed = ops.grouped_linear(still, None, self._into_latent)
        queries = ops.concatenate(absorbed, ops.rope(turned, rotation, size), heads)
        visible = Visibility(skipped_keys=spec.skipped_keys)
        attended = step.attend(ops, self._cache, queries, spec.scale, visible)
        return self._output(ops, ops.grouped_linear(attended, None, self._out_of_latent))
