"""The CUDA back end: torch for memory, streams, graphs and dense products, and Triton."""
