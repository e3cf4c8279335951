"""A module for each op: its launch, its reference, and the function that checks and records it.

Models record only plain launches. The fields that are marked as fused come from the passes.
"""

from ritorno.ir.ops import (
    activate,
    add,
    blend_rows,
    causal_conv,
    clamp,
    clamped_glu,
    combine_experts,
    concatenate,
    delta_rule,
    embed,
    gather,
    glu,
    group_dots,
    grouped_linear,
    hash_ngrams,
    layer_norm,
    linear,
    lookup,
    low_rank,
    mix_streams,
    multiply,
    paged_attention,
    pool_groups,
    pool_rows,
    position_scales,
    recent_attention,
    repeat,
    rms_norm,
    rope,
    rope_angles,
    route,
    sample,
    scale,
    scale_bytes,
    scatter,
    segment_attention,
    select_keys,
    selective_scan,
    sinkhorn,
    spread,
    store_kv,
    table_rows,
    turn_pairs,
)
from ritorno.ir.trace import Trace


class Ops(Trace):
    """The ops that layers call. Each does one thing, and passes fuse the list afterwards."""

    soft_cap = activate.soft_cap
    activate = activate.activate
    add = add.add
    blend_rows = blend_rows.blend_rows
    causal_conv = causal_conv.causal_conv
    clamp = clamp.clamp
    clamped_glu = clamped_glu.clamped_glu
    sum_groups = combine_experts.sum_groups
    combine_experts = combine_experts.combine_experts
    concatenate = concatenate.concatenate
    delta_rule = delta_rule.delta_rule
    embed = embed.embed
    gather = gather.gather
    glu = glu.glu
    group_dots = group_dots.group_dots
    grouped_linear = grouped_linear.grouped_linear
    hash_ngrams = hash_ngrams.hash_ngrams
    layer_norm = layer_norm.layer_norm
    linear = linear.linear
    lookup = lookup.lookup
    add_low_rank = low_rank.add_low_rank
    low_rank = low_rank.low_rank
    mix_streams = mix_streams.mix_streams
    multiply = multiply.multiply
    paged_attention = paged_attention.paged_attention
    pool_groups = pool_groups.pool_groups
    pool_rows = pool_rows.pool_rows
    position_scales = position_scales.position_scales
    recent_attention = recent_attention.recent_attention
    repeat = repeat.repeat
    rms_norm = rms_norm.rms_norm
    rope = rope.rope
    rope_angles = rope_angles.rope_angles
    route = route.route
    sample = sample.sample
    scale = scale.scale
    scale_bytes = scale_bytes.scale_bytes
    scatter = scatter.scatter
    segment_attention = segment_attention.segment_attention
    select_blocks = select_keys.select_blocks
    select_keys = select_keys.select_keys
    selective_scan = selective_scan.selective_scan
    sinkhorn = sinkhorn.sinkhorn
    spread = spread.spread
    store_kv = store_kv.store_kv
    table_rows = table_rows.table_rows
    turn_pairs = turn_pairs.turn_pairs
