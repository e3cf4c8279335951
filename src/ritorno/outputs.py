"""What `LLM` returns, under its path in vLLM."""

from ritorno.api.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
