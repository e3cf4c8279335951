"""Stores of bytes that keep what the prefix cache has held. Any of them may lose anything."""
