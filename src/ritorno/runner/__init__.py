"""Turns a scheduled step into buffers and a graph replay."""
