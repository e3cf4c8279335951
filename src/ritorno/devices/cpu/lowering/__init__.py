"""Turns each launch into calls. Grids and scratch follow from capacities, never from values."""

from ritorno.devices.cpu.calls import LOWERINGS
from ritorno.devices.cpu.lowering import attention, products, ranks, recurrence, rows

__all__ = ["LOWERINGS", "attention", "products", "ranks", "recurrence", "rows"]
