"""Tokenizing, and a cache of its results."""
