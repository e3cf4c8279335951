"""`LoRARequest`, under its path in vLLM."""

from ritorno.api.adapters import LoRARequest

__all__ = ["LoRARequest"]
