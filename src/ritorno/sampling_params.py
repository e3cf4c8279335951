"""A request's parameters, under their path in vLLM."""

from ritorno.core.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
