"""Starts the processes that run one model together, and keeps them in step."""
