"""The module path that vLLM's programs import `LoRARequest` from."""
