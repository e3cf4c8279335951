"""An LLM inference server that records each model step once and replays it."""

from typing import TYPE_CHECKING, Any

from ritorno.core.errors import RitornoError
from ritorno.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ritorno.frontend.llm import LLM

__all__ = ["LLM", "RitornoError", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line does not pay for it.
    if name == "LLM":
        from ritorno.frontend.llm import LLM

        return LLM
    raise AttributeError(f"module 'ritorno' has no attribute {name!r}")
