"""Runs launch lists on the native thread pool."""
