"""Drafters that are trained for one target, and published apart from it."""
