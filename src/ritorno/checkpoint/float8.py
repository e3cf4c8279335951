"""Published FP8 checkpoints, in the spellings `fp8` and `compressed-tensors`.

A weight is E4M3 codes times scales: one for the tensor, one for each row, or one for each block.
Scales of activations and of the KV cache are not read, since neither is kept in FP8.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ritorno.backends.buffers import FP8_GROUP, DType
from ritorno.backends.interface import HostArray, as_float32
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.safetensors import FLOAT8, SafetensorsSource
from ritorno.core.errors import CheckpointError
from ritorno.core.schema import Bounds

_Size = Annotated[int, Bounds(least=1)]
Block = tuple[int, int]


def _code_values() -> HostArray:
    codes = np.arange(256, dtype=np.uint16)
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16) * np.float16(256)
    return np.where(codes & 0x7F == 0x7F, np.float16("nan"), values)


CODE_VALUES = _code_values()


def published_blocks(config: ModelConfig) -> list[Block] | None:
    """The sizes of block that an FP8 checkpoint names. None if it is not quantized."""
    if not config.has("quantization_config"):
        return None
    scheme = config.section("quantization_config")
    method = scheme.get("quant_method", str, "an unnamed method")

    def refuse(what: str) -> CheckpointError:
        return CheckpointError(
            f"the checkpoint is quantized with {what}; only FP8 ones can be read"
        )

    if method == "fp8":
        return [scheme.get("weight_block_size", tuple[_Size, _Size], (FP8_GROUP, FP8_GROUP))]
    if method != "compressed-tensors":
        raise refuse(method)
    if scheme.values.get("transform_config"):
        raise refuse("compressed-tensors and transforms")
    blocks, groups = [], ModelConfig(scheme.get("config_groups", dict[str, Any], {}))
    for name in groups.values:
        weights = groups.section(name).section("weights")
        kind = f"{weights.get('type', str)}{weights.size('num_bits')}"
        if kind != "float8" or not weights.flag("symmetric", True):
            raise refuse(f"compressed-tensors in {kind}")
        group = 1, weights.get("group_size", int, FP8_GROUP)
        blocks.append(weights.get("block_structure", tuple[_Size, _Size], group))
    return blocks


class Float8Source(SafetensorsSource):
    def __init__(self, folder: Path, blocks: list[Block]) -> None:
        super().__init__(folder)
        self._blocks = blocks

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if self._is_float8(name):
            self._check_as(name, shape, {FLOAT8})
            self._scaling(name)
        else:
            super().check(name, shape)

    def has_codes(self, name: str) -> bool:
        if not self._is_float8(name):
            return False
        columns = self._scaling(name)[1][1]
        return columns % FP8_GROUP == 0 or columns >= self._entry(name).shape[-1]

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[tuple[HostArray, DType]]:
        if not self._is_float8(name):
            yield from super().read(name, shape)
            return
        for codes, scales in self._runs(name, 1):
            yield (codes * scales).reshape(-1, shape[-1]), DType.FLOAT32

    def read_codes(self, name: str) -> Iterator[tuple[HostArray, HostArray]]:
        return self._runs(name, FP8_GROUP)

    def _is_float8(self, name: str) -> bool:
        return self.has(name) and self._entry(name).dtype == FLOAT8

    def _runs(self, name: str, stride: int) -> Iterator[tuple[HostArray, HostArray]]:
        """Rows of codes, and the scales of every so many of their columns."""
        shape, (scale_name, block) = self._entry(name).shape, self._scaling(name)
        outputs, inputs = (1, *shape)[-2:]
        size = math.prod(self._entry(scale_name).shape)
        ((values, dtype),) = super().read(scale_name, (size,))
        scales = as_float32(values, dtype).reshape(-1, -(-inputs // block[1]))
        scales = scales[:, np.arange(0, inputs, stride) // block[1]] if stride > 1 else scales
        first = 0
        for codes, _ in super().read(name, shape):
            expert, row = np.divmod(np.arange(first, first := first + len(codes)), outputs)
            own = scales[(expert * -(-outputs // block[0]) + row // block[0]) % len(scales)]
            yield CODE_VALUES[codes], own if stride > 1 else own[:, np.arange(inputs) // block[1]]

    def _scaling(self, name: str) -> tuple[str, Block]:
        """The tensor that has the scales, and the block that each is for."""
        scale_name = f"{name}_scale_inv" if self.has(f"{name}_scale_inv") else f"{name}_scale"
        shape, found = self._entry(name).shape, self._entry(scale_name).shape
        super().check(scale_name, found)
        experts, (outputs, inputs) = shape[:-2], (1, *shape)[-2:]
        if math.prod(found) == 1:
            return scale_name, (outputs, inputs)
        for rows, columns in [(1, inputs), (outputs, inputs), *self._blocks]:
            if (*found, 1, 1)[: len(shape)] == (
                *experts,
                -(-outputs // rows),
                -(-inputs // columns),
            ):
                return scale_name, (rows, columns)
        raise CheckpointError(
            f"the tensor {scale_name} has shape {list(found)}, which does not fit {list(shape)}"
        )
