"""`LoRARequest`, under its path in vLLM."""

from ritorno.frontend.adapters import LoRARequest

__all__ = ["LoRARequest"]
