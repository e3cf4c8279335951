"""Turns each launch into calls. Grids and scratch follow from capacities, never from values."""
