"""Takes GGUF's blocks apart into the codes and fields of ir/coded.py. No value changes."""

from collections.abc import Callable, Mapping

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ritorno.checkpoint.gguf import codebooks
from ritorno.checkpoint.gguf.codebooks import Parts
from ritorno.ir.buffers import DType, WeightFormat
from ritorno.ir.host_arrays import HostArray

FLOATS = {Type.F32: DType.FLOAT32, Type.F16: DType.FLOAT16, Type.BF16: DType.BFLOAT16}

_SIGN = np.uint8(0x80)


def _spread(packed: HostArray, bits: int, run: int) -> HostArray:
    """In each run of so many bytes, the lowest bits of them all come first, and then the next."""
    # Numpy is quick only along a long axis, so the shifts come first and a run is moved whole.
    word = np.dtype(f"u{min(run, 8)}")
    words = np.ascontiguousarray(packed).view(word).ravel()
    mask = np.full(word.itemsize, (1 << bits) - 1, np.uint8).view(word)
    spread = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for part in range(8 // bits):
        spread[:, part] = (words >> word.type(part * bits) & mask).view(spread.dtype)
    return spread.view(np.uint8).reshape(len(packed), -1)


def _joined(low: HostArray, high: HostArray, low_bits: int) -> HostArray:
    joined: HostArray = low | high * np.uint8(1 << low_bits)
    return joined


def _negated(half: HostArray) -> HostArray:
    """GGUF takes its minimums away."""
    negated: HostArray = half ^ np.array([0, _SIGN], np.uint8)
    return negated


def _four_bits(blocks: HostArray) -> Parts:
    return _spread(blocks[:, -16:], 4, 16), blocks[:, :-16]


def _five_bits(blocks: HostArray) -> Parts:
    fifths = np.unpackbits(blocks[:, -20:-16].ravel(), bitorder="little").reshape(-1, 32)
    return _joined(_spread(blocks[:, -16:], 4, 16), fifths, 4), blocks[:, :-20]


def _q8_0(blocks: HostArray) -> Parts:
    return blocks[:, 2:].copy() ^ _SIGN, blocks[:, :2]


def _q2_k(blocks: HostArray) -> Parts:
    fields = [blocks[:, 80:82], _negated(blocks[:, 82:]), blocks[:, :16]]
    return _spread(blocks[:, 16:80], 2, 32), np.hstack(fields)


def _q3_k(blocks: HostArray) -> Parts:
    codes = _joined(_spread(blocks[:, 32:96], 2, 32), _spread(blocks[:, :32], 1, 32), 2)
    scales = _joined(_spread(blocks[:, 96:104], 4, 8), _spread(blocks[:, 104:108], 2, 4), 4)
    return codes, np.hstack([blocks[:, 108:], scales - np.uint8(32)])


def _q4_k(blocks: HostArray) -> Parts:
    scales, minimums, shared = np.ascontiguousarray(blocks[:, 4:16]).view(np.uint32).T
    pairs = np.empty((len(blocks), 8, 2), np.uint8)
    for part, (own, nibbles) in enumerate([(scales, shared), (minimums, shared >> 4)]):
        halves = own & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | own >> 2 & 0x30303030
        pairs[:, :, part] = np.stack(halves, axis=1).view(np.uint8)
    fields = [blocks[:, :2], _negated(blocks[:, 2:4]), pairs.reshape(-1, 16)]
    return _spread(blocks[:, -128:], 4, 32), np.hstack(fields)


def _q5_k(blocks: HostArray) -> Parts:
    low, fields = _q4_k(blocks)
    return _joined(low, _spread(blocks[:, 16:48], 1, 32), 4), fields


def _q6_k(blocks: HostArray) -> Parts:
    codes = _joined(_spread(blocks[:, :128], 4, 64), _spread(blocks[:, 128:192], 2, 32), 4)
    return codes, np.hstack([blocks[:, 208:], blocks[:, 192:208]])


def _iq4_xs(blocks: HostArray) -> Parts:
    scales = _joined(_spread(blocks[:, 4:8], 4, 1), _spread(blocks[:, 2:4], 2, 1), 4)
    return _spread(blocks[:, 8:], 4, 16), np.hstack([blocks[:, :2], scales - np.uint8(32)])


def _nvfp4(blocks: HostArray) -> Parts:
    scales = blocks[:, :4] & ~_SIGN
    return _spread(blocks[:, 4:], 4, 8), np.where(scales == 0x7F, np.uint8(0), scales)


_PARTS: Mapping[Type, Callable[[HostArray], Parts]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _four_bits,
    Type.Q4_1: _four_bits,
    Type.Q5_0: _five_bits,
    Type.Q5_1: _five_bits,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ1_S: codebooks.iq1_s,
    Type.IQ1_M: codebooks.iq1_m,
    Type.IQ2_XXS: codebooks.iq2_xxs,
    Type.IQ2_XS: codebooks.iq2_xs,
    Type.IQ2_S: codebooks.iq2_s,
    Type.IQ3_XXS: codebooks.iq3_xxs,
    Type.IQ3_S: codebooks.iq3_s,
    Type.IQ4_NL: _four_bits,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _four_bits,
    Type.NVFP4: _nvfp4,
}
FORMATS = {type: WeightFormat["IQ2" if "IQ2" in type.name else type.name] for type in _PARTS}
TYPES = [*FLOATS, *FORMATS]


def codes_and_fields(rows: HostArray, type: Type) -> Parts:
    """Return both with a row for each row of bytes."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[type]
    codes, fields = _PARTS[type](rows.reshape(-1, block_bytes))
    return codes.reshape(len(rows), -1), fields.reshape(len(rows), -1)


def as_floats(data: HostArray, type: Type) -> HostArray:
    """Return the values of whole blocks in float32, along the last axis."""
    with np.errstate(all="ignore"):
        return np.asarray(gguf.quants.dequantize(data, type), np.float32)
