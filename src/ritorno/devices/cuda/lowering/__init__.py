"""Turns each launch into calls. Grids and scratch follow from capacities, never from values."""

from ritorno.devices.cuda.calls import LOWERINGS
from ritorno.devices.cuda.lowering import attention, products, ranks, recurrence, rows
from ritorno.ir.launch import Launch
from ritorno.ir.ops.delta_rule import DeltaRule
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.route import Route
from ritorno.ir.ops.sample import Sample
from ritorno.ir.ops.select_keys import SelectKeys

__all__ = ["LOWERINGS", "attention", "has_kernel", "products", "ranks", "recurrence", "rows"]


def has_kernel(launch: Launch) -> bool:
    return type(launch) in LOWERINGS and not _needs_reference(launch)


def _needs_reference(launch: Launch) -> object:
    """Whether it asks for something that its op's kernel does not do."""
    match launch:
        case Sample():
            is_raw = launch.logprobs_mode == "raw_logprobs"
            return not is_raw or launch.reports_margin or launch.first_timestamp
        case DeltaRule():
            return launch.weights.shape.decays_by_channel or launch.weights.decay_floor
        case PagedAttention():
            seen = launch.visible
            return (seen.selected or seen.pooled) and (seen.later_keys or seen.is_chunked)
        case Route():
            return launch.spec.takes_weights or launch.table
        case SelectKeys():
            return launch.pooled.block_size % launch.pooled.group_keys
    return False
