"""An LLM inference server that records each model step once and replays it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ritorno.core.errors import RitornoError
from ritorno.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ritorno.api.async_llm import AsyncLLM
    from ritorno.api.llm import LLM
    from ritorno.api.llm_engine import LLMEngine
    from ritorno.api.outputs import RequestOutput
    from ritorno.api.pooling import PoolingParams
    from ritorno.core.engine_args import EngineArgs
    from ritorno.inputs import TokensPrompt

__all__ = [
    "LLM",
    "AsyncLLM",
    "EngineArgs",
    "LLMEngine",
    "PoolingParams",
    "RequestOutput",
    "RitornoError",
    "SamplingParams",
    "TokensPrompt",
]

# Each is imported on first use, so that the command line does not pay for it.
_MODULES = {
    "AsyncLLM": "api.async_llm",
    "EngineArgs": "core.engine_args",
    "LLM": "api.llm",
    "LLMEngine": "api.llm_engine",
    "PoolingParams": "api.pooling",
    "RequestOutput": "api.outputs",
    "TokensPrompt": "inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ritorno' has no attribute {name!r}")
    return getattr(import_module(f"ritorno.{_MODULES[name]}"), name)
