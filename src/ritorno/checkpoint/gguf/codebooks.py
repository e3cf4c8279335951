"""Takes apart the blocks of GGUF's IQ1, IQ2 and IQ3 types.

In the file, an index names a run of 4 or 8 weights in a codebook. Looking those up in every product
would be slow, so each weight gets a code of its own here, in some more bits. No value changes.
"""

import functools
from typing import Any

import numpy as np
from gguf import quants

from ritorno.ir.host_arrays import HostArray

Parts = tuple[HostArray, HostArray]
"""For each block, a byte for each code, and the bytes of its fields."""

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# The eighth sign makes the number of negative weights even.
_WITH_EIGHTH = (np.arange(128) | _BITS[:128].sum(1, np.int64) % 2 << 7).astype(np.uint8)
_EACH_BYTE = np.uint64(0x0101_0101_0101_0101)


@functools.cache
def _codebook(kind: Any) -> HostArray:
    """Return a word for each entry, with a byte for the rank of each of its magnitudes."""
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    words: HostArray = ranks.view(f"u{ranks.shape[1]}")[:, 0]
    return words


def _words(data: HostArray, size: int) -> HostArray:
    return np.ascontiguousarray(data).view(f"u{size}")


def _fields(words: HostArray, bits: int, count: int) -> HostArray:
    """List each word's lowest fields."""
    shifts = np.arange(0, bits * count, bits, dtype=words.dtype)
    fields: HostArray = words[..., None] >> shifts & (1 << bits) - 1
    return fields.reshape(len(words), -1)


def _signed(kind: Any, indices: HostArray, signs: HostArray, sign_bit: int) -> HostArray:
    """`signs` has a byte for each eight weights."""
    masks = (_BITS * np.uint8(sign_bit)).view(np.uint64)[:, 0]
    return _words(_words(_codebook(kind)[indices], 8) | masks[signs], 1)


def _with_scales(unit: HostArray, scales: HostArray) -> HostArray:
    return np.hstack([unit, (2 * scales + 1).astype(np.uint8)])


def _high(bits: HostArray) -> HostArray:
    high: HostArray = bits.astype(np.uint16) << 8
    return high


def iq2_xxs(blocks: HostArray) -> Parts:
    words = _words(blocks[:, 2:], 4)
    indices, rest = _words(words[:, ::2], 1), words[:, 1::2]
    codes = _signed(quants.IQ2_XXS, indices, _WITH_EIGHTH[_fields(rest, 7, 4)], 4)
    return codes, _with_scales(blocks[:, :2], (rest >> 28).repeat(2, axis=1))


def iq2_xs(blocks: HostArray) -> Parts:
    words = _words(blocks[:, 2:66], 2)
    codes = _signed(quants.IQ2_XS, words & 511, _WITH_EIGHTH[words >> 9], 4)
    return codes, _with_scales(blocks[:, :2], _fields(blocks[:, 66:], 4, 2))


def iq2_s(blocks: HostArray) -> Parts:
    indices = blocks[:, 2:34] | _high(_fields(blocks[:, 66:74], 2, 4))
    codes = _signed(quants.IQ2_S, indices, blocks[:, 34:66], 4)
    return codes, _with_scales(blocks[:, :2], _fields(blocks[:, 74:], 4, 2))


def iq3_xxs(blocks: HostArray) -> Parts:
    rest = _words(blocks[:, 66:], 4)
    codes = _signed(quants.IQ3_XXS, blocks[:, 2:66], _WITH_EIGHTH[_fields(rest, 7, 4)], 8)
    return codes, _with_scales(blocks[:, :2], rest >> 28)


def iq3_s(blocks: HostArray) -> Parts:
    indices = blocks[:, 2:66] | _high(_fields(blocks[:, 66:74], 1, 8))
    codes = _signed(quants.IQ3_S, indices, blocks[:, 74:106], 8)
    return codes, _with_scales(blocks[:, :2], _fields(blocks[:, 106:], 4, 2))


def iq1_s(blocks: HostArray) -> Parts:
    """A weight is -1, 0 or 1 and an eighth more or less: in eighths, 8 * code less 7 or 9."""
    rest = _words(blocks[:, 34:], 2)
    codes = _codebook(quants.IQ1_S)[blocks[:, 2:34] | _high(_fields(rest, 3, 4))]
    scales = 2 * (rest >> 12 & 7) + 1
    pairs = np.stack([8 * scales, (7 + 2 * (rest >> 15)) * scales], 2).astype(np.uint8)
    units = blocks[:, :2], blocks[:, :2] ^ np.array([0, 0x80], np.uint8)
    return _words(codes, 1), np.hstack([*units, pairs.reshape(len(blocks), -1)])


def iq1_m(blocks: HostArray) -> Parts:
    """Each run of eight has its own eighth, so that goes into the codes' third bit."""
    rest, scales = _fields(blocks[:, 32:48], 4, 2), _words(blocks[:, 48:], 2)
    codes = _codebook(quants.IQ1_M)[blocks[:, :32] | _high(rest & 7)] | (rest >> 1 & 4) * _EACH_BYTE
    unit = (scales >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(1, np.uint16, keepdims=True)
    return _words(codes, 1), _with_scales(_words(unit, 1), _fields(scales, 3, 4))
