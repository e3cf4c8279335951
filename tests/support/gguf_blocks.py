"""Random blocks of each GGUF type."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# Where each type's blocks have a float16, and the size that keeps its weights near 0.1.
_HALVES = {
    "Q8_0": ([0], 1e-3),
    "Q4_0": ([0], 2e-2),
    "Q4_1": ([0, 2], 1e-2),
    "Q5_0": ([0], 1e-2),
    "Q5_1": ([0, 2], 5e-3),
    "Q2_K": ([80, 82], 5e-3),
    "Q3_K": ([108], 2e-3),
    "Q4_K": ([0, 2], 3e-4),
    "Q5_K": ([0, 2], 2e-4),
    "Q6_K": ([208], 7e-5),
    "IQ1_S": ([0], 1e-2),
    "IQ1_M": ([], 0),
    "IQ2_XXS": ([0], 2e-3),
    "IQ2_XS": ([0], 2e-3),
    "IQ2_S": ([0], 2e-3),
    "IQ3_XXS": ([0], 7e-4),
    "IQ3_S": ([0], 7e-4),
    "IQ4_NL": ([0], 1e-3),
    "IQ4_XS": ([0], 7e-5),
    "MXFP4": ([], 0),
    "NVFP4": ([], 0),
}
QUANTIZED = [*_HALVES]


def random_blocks(name, shape, seed=0):
    """Random bytes of a type with tame scales, and their values by the gguf package."""
    rng, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = rng.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)
    places, scale = _HALVES[name]
    for place in places:
        halves = rng.normal(0, scale, (len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = halves.view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 4 + 119
    if name == "IQ1_M":  # The top bits of its last four words are its float16.
        blocks[:, -1] = blocks[:, -1] & 0x8F | 0x10
    if name == "NVFP4":
        blocks[:, :4] %= 24
    data = blocks.reshape(*shape[:-1], -1)
    return (data, Type[name]), gguf.quants.dequantize(data, Type[name])
