"""Turns each launch into calls. Grids and scratch follow from capacities, never from values."""

from ritorno.devices.cuda.calls import LOWERINGS
from ritorno.devices.cuda.lowering import attention, products, ranks, recurrence, rows
from ritorno.ir.launch import Launch
from ritorno.ir.ops.sample import Sample

__all__ = ["LOWERINGS", "attention", "has_kernel", "products", "ranks", "recurrence", "rows"]


def has_kernel(launch: Launch) -> bool:
    if isinstance(launch, Sample) and (
        launch.logprobs_mode != "raw_logprobs" or launch.reports_margin or launch.first_timestamp
    ):
        return False
    return type(launch) in LOWERINGS
