"""Answers files of requests."""
