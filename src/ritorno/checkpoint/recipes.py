"""Chooses each matrix's format, for a model that is quantized as it loads."""

import re

from ritorno.checkpoint.tensors import Tensor
from ritorno.ir.buffers import WeightFormat

_BY_BITS = {4: WeightFormat.Q4_K, 5: WeightFormat.Q5_K, 6: WeightFormat.Q6_1}
# Each match is worth a bit. Values are few and decide much. The first layers' down projections
# make the few huge activations that all later layers attend to.
_SENSITIVE = (
    r"\.v_proj\.",
    r"layers\.[0-7]\..*\.(down_proj|w2)",
    r"layers\.[01]\..*\.(down_proj|w2)",
)
_WRITES_HIDDEN = r"\.(o_proj|out_proj|down_proj|w2)"
_NARROW = 1024  # A model with a smaller hidden size has little to spare, and gets one more bit.


def format_in(quantization: str, tensor: Tensor, is_table: bool, is_delicate: bool) -> WeightFormat:
    """A delicate matrix is one that 4 bits would harm most. Every table is one."""
    if quantization != "q4_mix":
        format = WeightFormat[quantization.upper()]
        return WeightFormat.INT8 if is_delicate and format is WeightFormat.INT4 else format
    if is_table or is_delicate:
        return _BY_BITS[6] if is_table else WeightFormat.INT8
    hidden = tensor.rows if re.search(_WRITES_HIDDEN, tensor.name) else tensor.columns
    bits = 4 + (hidden < _NARROW) + sum(bool(re.search(one, tensor.name)) for one in _SENSITIVE)
    return _BY_BITS[min(bits, 6)]
