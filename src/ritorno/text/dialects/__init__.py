"""How models mark up tool calls and reasoning.

A dialect is one description in `catalog`. The streaming readers, the grammar that forces a call,
the writer of earlier calls and the form of call ids all work from that description.
"""
