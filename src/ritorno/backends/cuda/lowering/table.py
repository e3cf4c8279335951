"""Which function lowers each op."""

from collections.abc import Callable
from typing import Any

from ritorno.backends import launches
from ritorno.backends.cuda.calls import Call, Resources
from ritorno.backends.cuda.lowering import attention, products, recurrence, rows

LOWERINGS: dict[type[launches.Launch], Callable[[Any, Resources], list[Call]]] = {
    launches.Lookup: rows.lookup,
    launches.Embed: rows.embed,
    launches.ScaleBytes: rows.scale_bytes,
    launches.Gather: rows.gather,
    launches.Scatter: rows.scatter,
    launches.Concatenate: rows.concatenate,
    launches.RmsNorm: rows.rms_norm,
    launches.LayerNorm: rows.layer_norm,
    launches.Sample: rows.sample,
    launches.Linear: products.linear,
    launches.Route: products.route,
    launches.GroupedLinear: products.grouped_linear,
    launches.CombineExperts: products.combine_experts,
    launches.RopeAngles: attention.rope_angles,
    launches.RopeAndCache: attention.rope_and_cache,
    launches.PagedAttention: attention.paged_attention,
    launches.SegmentAttention: attention.segment_attention,
    launches.CausalConv: recurrence.causal_conv,
    launches.SelectiveScan: recurrence.selective_scan,
}
