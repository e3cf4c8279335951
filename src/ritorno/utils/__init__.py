"""What vLLM's programs import from `vllm.utils`. Ritorno itself uses none of it."""
