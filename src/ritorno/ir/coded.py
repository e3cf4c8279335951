"""The formats that hold a quantized file's own codes and scales, with no rounding.

A weight is (value * scale + offset) * factor. Its code gives the value, and its row the factor.
Each group of a row's inputs has some 16-bit fields, which give a scale and an offset for each span
of the group. csrc/kernels/formats/coded_formats.h lists the same formats.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from ritorno.ir.buffers import WeightFormat
from ritorno.ir.host_arrays import HostArray


class Values(IntEnum):
    LINEAR = auto()
    """The code less the form's zero."""
    DOUBLED_E2M1 = auto()
    NON_LINEAR = auto()
    """The 16 values of GGUF's IQ4 types."""
    TERNARY = auto()
    """-8, 0 or 8 by the low bits, and then 1 more, or with the top bit 1 less."""
    THREE_SIZES = auto()
    """8, 25 or 43. In this and the rest, the top bit is the sign."""
    EIGHT_SIZES = auto()
    """4 to 52 by 8, and then 62."""
    ODD = auto()
    """1 to 15."""


class Fields(IntEnum):
    """What a group's fields are. A unit is a float16, and the lowest bits of a field come first."""

    SCALE = auto()
    """A float16."""
    SCALE_AND_OFFSET = auto()
    ZERO_POINT = auto()
    """The halves of a float32 scale, whose last 12 bits are the code that stands for zero."""
    BYTE_PAIRS = auto()
    """A unit for scales and one for offsets, and then each span's unsigned multiples of both."""
    NIBBLE_PAIRS = auto()
    SIGNED_BYTES = auto()
    """A unit, and then each span's scale as a multiple of it."""
    EXPONENTS = auto()
    """A byte for each span, as in a float32."""
    FLOAT8 = auto()
    """An E4M3 for each span."""


@dataclass(frozen=True)
class Form:
    code_bits: int
    fields: Fields
    field_count: int
    zero: int = 0
    span: int = 32
    values: Values = Values.LINEAR
    multiple: int = 1
    """What it holds is so many times the file's weights, which the factor makes up for."""


FORMS = {
    WeightFormat.UINT8: Form(8, Fields.ZERO_POINT, 2),
    WeightFormat.UINT4: Form(4, Fields.ZERO_POINT, 2),
    WeightFormat.MXFP4: Form(4, Fields.EXPONENTS, 1, values=Values.DOUBLED_E2M1, multiple=2),
    WeightFormat.NVFP4: Form(4, Fields.FLOAT8, 1, span=16, values=Values.DOUBLED_E2M1, multiple=2),
    WeightFormat.Q4_0: Form(4, Fields.SCALE, 1, zero=8),
    WeightFormat.Q5_0: Form(5, Fields.SCALE, 1, zero=16),
    WeightFormat.Q8_0: Form(8, Fields.SCALE, 1, zero=128),
    WeightFormat.Q4_1: Form(4, Fields.SCALE_AND_OFFSET, 2),
    WeightFormat.Q5_1: Form(5, Fields.SCALE_AND_OFFSET, 2),
    WeightFormat.Q2_K: Form(2, Fields.NIBBLE_PAIRS, 10, span=16),
    WeightFormat.Q3_K: Form(3, Fields.SIGNED_BYTES, 9, zero=4, span=16),
    WeightFormat.Q4_K: Form(4, Fields.BYTE_PAIRS, 10),
    WeightFormat.Q5_K: Form(5, Fields.BYTE_PAIRS, 10),
    WeightFormat.Q6_K: Form(6, Fields.SIGNED_BYTES, 9, zero=32, span=16),
    WeightFormat.Q6_1: Form(6, Fields.BYTE_PAIRS, 10),
    WeightFormat.IQ1_S: Form(2, Fields.BYTE_PAIRS, 10, multiple=8),
    WeightFormat.IQ1_M: Form(3, Fields.SIGNED_BYTES, 9, span=16, values=Values.TERNARY, multiple=8),
    WeightFormat.IQ2: Form(
        3, Fields.SIGNED_BYTES, 9, span=16, values=Values.THREE_SIZES, multiple=8
    ),
    WeightFormat.IQ3_XXS: Form(4, Fields.SIGNED_BYTES, 5, values=Values.EIGHT_SIZES, multiple=4),
    WeightFormat.IQ3_S: Form(4, Fields.SIGNED_BYTES, 5, values=Values.ODD),
    WeightFormat.IQ4_NL: Form(4, Fields.SCALE, 1, values=Values.NON_LINEAR),
    WeightFormat.IQ4_XS: Form(4, Fields.SIGNED_BYTES, 5, values=Values.NON_LINEAR),
}


def scalings_of(format: WeightFormat, factors: HostArray | float, fields: HostArray) -> HostArray:
    """Return rows as `Backend.fill_codes` takes them. `fields` has each row's in any type, and
    `factors` one for each row or for all."""
    rows = np.ascontiguousarray(fields).view(np.uint8).reshape(len(fields), -1)
    column = np.empty((len(rows), 1), np.float32)
    column[:, 0] = np.ravel(factors) / FORMS[format].multiple
    padding = np.zeros((len(rows), rows.shape[1] % 2), np.uint8)
    return np.hstack([column.view(np.uint8), rows, padding]).view(np.uint16)


def scalings_width(format: WeightFormat, groups: int) -> int:
    return 2 + groups * FORMS[format].field_count
