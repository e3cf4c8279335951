"""Llama, and other families with attention and one MLP in each layer."""
