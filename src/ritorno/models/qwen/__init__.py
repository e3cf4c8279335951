"""Alibaba's Qwen families."""
