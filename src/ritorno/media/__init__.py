"""Turns what is not text into an encoder's input."""
