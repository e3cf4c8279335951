"""Weights in E2M1: MXFP4, whose scales are powers of two, and NVFP4, whose scales are E4M3 times
one float32 for the tensor. Two neighbours share a byte, and the even one has its low half."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ritorno.checkpoint.safetensors import SafetensorsSource
from ritorno.checkpoint.schemes.float8 import CODE_VALUES, EXPONENT_DTYPES, EXPONENT_VALUES
from ritorno.checkpoint.schemes.scheme import Scheme, part_name, read_rows, unpacked
from ritorno.checkpoint.tensors import Coding, QuantizedRows, Shape, Spans, row_runs
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import WeightFormat

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float16)
E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])

BLOCK_WEIGHTS = {WeightFormat.MXFP4: 32, WeightFormat.NVFP4: 16}

_SCALE_VALUES = {
    WeightFormat.MXFP4: EXPONENT_VALUES,
    WeightFormat.NVFP4: CODE_VALUES.astype(np.float32),
}
_SCALE_DTYPES = {WeightFormat.MXFP4: EXPONENT_DTYPES, WeightFormat.NVFP4: ("F8_E4M3",)}
_CODE_DTYPES = "U8", "I8"


@dataclass(frozen=True)
class Float4(Scheme):
    """Its tensors are named by adding these suffixes to the weight's name."""

    format: WeightFormat
    codes: str
    scales: str
    factor: str | None = None
    factor_divides: bool = False
    has_block_axis: bool = False
    """Whether each group's bytes have an axis of their own."""

    def covers(self, files: SafetensorsSource, name: str) -> bool:
        parts = {
            name + self.codes: _CODE_DTYPES,
            part_name(name, self.scales): _SCALE_DTYPES[self.format],
        }
        return all(files.has(one) and files.entry(one).dtype in parts[one] for one in parts)

    def check(self, files: SafetensorsSource, name: str, shape: Shape) -> None:
        *outer, inputs = shape
        groups, rest = divmod(inputs, group := BLOCK_WEIGHTS[self.format])
        if rest:
            raise CheckpointError(f"the tensor {name} has {inputs} inputs, and groups of {group}")
        row = (groups, group // 2) if self.has_block_axis else (inputs // 2,)
        files.check_as(name + self.codes, (*outer, *row), _CODE_DTYPES)
        files.check_as(part_name(name, self.scales), (*outer, groups), _SCALE_DTYPES[self.format])
        if self.factor:
            files.check(name + self.factor, (1,) * len(files.entry(name + self.factor).shape))

    def coding(self, files: SafetensorsSource, name: str, shape: Shape) -> Coding:
        return Coding.of(self.format)

    def read(
        self, files: SafetensorsSource, name: str, shape: Shape, spans: Spans
    ) -> Iterator[QuantizedRows]:
        inputs, group = shape[-1], BLOCK_WEIGHTS[self.format]
        factor = files.values(name + self.factor) if self.factor else np.ones(1, np.float32)
        with np.errstate(divide="ignore"):
            factor = 1 / factor if self.factor_divides else factor
        for rows in row_runs(shape, spans):
            codes = unpacked(read_rows(files, name + self.codes, rows, inputs // 2), 4)
            scales = read_rows(files, part_name(name, self.scales), rows, inputs // group)
            values = _SCALE_VALUES[self.format][scales]
            yield QuantizedRows(codes, E2M1, values, group, factors=factor, scale_codes=scales)


GPT_OSS = Float4(WeightFormat.MXFP4, "_blocks", "_scales", has_block_axis=True)
DEEPSEEK = Float4(WeightFormat.MXFP4, "", ".scale")
MODELOPT = Float4(WeightFormat.NVFP4, "", "_scale", "_scale_2")
COMPRESSED = [
    Float4(WeightFormat.MXFP4, "_packed", "_scale"),
    Float4(WeightFormat.NVFP4, "_packed", "_scale", "_global_scale", factor_divides=True),
]
