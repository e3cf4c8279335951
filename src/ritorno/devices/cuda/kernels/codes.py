"""Decodes a tile of quantized weights in registers. devices/cuda/coded.py has their layout."""

import triton
import triton.language as tl

from ritorno.devices.cuda.coded import TILE_INPUTS
from ritorno.devices.cuda.kernels.shared import kernel, live_count
from ritorno.ir.coded import Fields, Values

_TILE_INPUTS = tl.constexpr(TILE_INPUTS)
_DOUBLED_E2M1 = tl.constexpr(int(Values.DOUBLED_E2M1))
_TERNARY = tl.constexpr(int(Values.TERNARY))
_THREE_SIZES = tl.constexpr(int(Values.THREE_SIZES))
_EIGHT_SIZES = tl.constexpr(int(Values.EIGHT_SIZES))
_ODD = tl.constexpr(int(Values.ODD))
_NON_LINEAR = tl.constexpr(int(Values.NON_LINEAR))
_SCALE_AND_OFFSET = tl.constexpr(int(Fields.SCALE_AND_OFFSET))
_ZERO_POINT = tl.constexpr(int(Fields.ZERO_POINT))
_BYTE_PAIRS = tl.constexpr(int(Fields.BYTE_PAIRS))
_NIBBLE_PAIRS = tl.constexpr(int(Fields.NIBBLE_PAIRS))
_SIGNED_BYTES = tl.constexpr(int(Fields.SIGNED_BYTES))
_EXPONENTS = tl.constexpr(int(Fields.EXPONENTS))
_FLOAT8 = tl.constexpr(int(Fields.FLOAT8))


@triton.jit
def widen_fp8(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Return E4M3 codes as float16. A GPU with no such type gets their values over 256."""
    if HAS_FP8:
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.int32)
        halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return halves


@triton.jit
def _unpack(
    starts: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    SHARING: tl.constexpr = 8 // BITS
    places = first // SHARING + tl.arange(0, DEPTH // SHARING)
    packed = tl.load(starts[:, None] + places[None, :]).to(tl.int32)
    codes = packed[:, :, None] >> tl.arange(0, SHARING)[None, None, :] * BITS & (1 << BITS) - 1
    return tl.reshape(codes, [starts.shape[0], DEPTH])


@triton.jit
def _values(codes: tl.tensor, VALUES: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    if VALUES == _DOUBLED_E2M1:
        sizes = tl.where(codes & 4 > 0, 0xC864, 0x3210) >> (codes & 3) * 4 & 15
        values = tl.where(codes > 7, -sizes, sizes)
    elif VALUES == _NON_LINEAR:
        # Each word has the sizes of four values, and the first eight are negative.
        negative = tl.where(codes < 4, 0x4153687F, 0x0A162331)
        words = tl.where(codes < 8, negative, tl.where(codes < 12, 0x26190D01, 0x71594535))
        sizes = words >> (codes & 3) * 8 & 127
        values = tl.where(codes < 8, -sizes, sizes)
    elif VALUES == _TERNARY:
        values = (codes & 3) * 8 - tl.where(codes > 3, 9, 7)
    elif VALUES == _THREE_SIZES:
        sizes = 0x2B1908 >> (codes & 3) * 8 & 127
        values = tl.where(codes > 3, -sizes, sizes)
    elif VALUES == _EIGHT_SIZES:
        sizes = tl.where(codes & 7 == 7, 62, (codes & 7) * 8 + 4)
        values = tl.where(codes > 7, -sizes, sizes)
    elif VALUES == _ODD:
        values = tl.where(codes > 7, 15 - 2 * codes, 2 * codes + 1)
    else:
        values = codes - ZERO
    return values.to(tl.float32)


@triton.jit
def _bits(fields: tl.tensor, number: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Take the fields as numbers of so many bits, and return one."""
    word = tl.load(fields + number // (16 // BITS)).to(tl.int16, bitcast=True).to(tl.int32)
    return word >> number % (16 // BITS) * BITS & (1 << BITS) - 1


@triton.jit
def _scaling(fields: tl.tensor, span: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the scales and offsets of spans, given by their groups' fields and their numbers."""
    scale = tl.load(fields).to(tl.float32)
    offset = tl.zeros(scale.shape, tl.float32)
    if KIND == _SCALE_AND_OFFSET:
        offset = tl.load(fields + 1).to(tl.float32)
    elif KIND == _ZERO_POINT:
        low = _bits(fields, 0, 16)
        scale = (_bits(fields, 1, 16) << 16 | low & 0xF000).to(tl.float32, bitcast=True)
        offset = -scale * (low & 0xFFF)
    elif KIND == _BYTE_PAIRS or KIND == _NIBBLE_PAIRS:  # noqa: SIM109  (Triton has no `in`.)
        BITS: tl.constexpr = 8 if KIND == _BYTE_PAIRS else 4
        pair = _bits(fields + 2, span, 2 * BITS)
        scale *= pair & (1 << BITS) - 1
        offset = tl.load(fields + 1).to(tl.float32) * (pair >> BITS)
    elif KIND == _SIGNED_BYTES:
        scale *= _bits(fields + 1, span, 8) << 24 >> 24
    elif KIND == _EXPONENTS:
        scale = (_bits(fields, span, 8) << 23).to(tl.float32, bitcast=True)
    elif KIND == _FLOAT8:
        scale = widen_fp8(_bits(fields, span, 8), False).to(tl.float32) * 256
    return scale, offset


@triton.jit
def decode(
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    DEPTH: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Return some rows of weights from the input `first` on, in float32 and less their factors."""
    BITS: tl.constexpr = FORM[0]
    FIELDS: tl.constexpr = FORM[4]
    SPAN: tl.constexpr = FORM[5]
    LOW_BITS: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    PADDED: tl.constexpr = (INPUTS + _TILE_INPUTS - 1) // _TILE_INPUTS * _TILE_INPUTS
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    rows = rows.to(tl.int64)
    starts = weight + rows * (PADDED * BITS // 8)
    codes = _unpack(starts, first, DEPTH, LOW_BITS)
    if BITS > LOW_BITS:
        codes |= _unpack(starts + PADDED * LOW_BITS // 8, first, DEPTH, BITS - LOW_BITS) << LOW_BITS
    inputs = tl.minimum(first + tl.arange(0, DEPTH // SPAN) * SPAN, INPUTS - 1)[None, :]
    fields = scales + (rows[:, None] * GROUPS + inputs // GROUP) * FIELDS
    scale, offset = _scaling(fields, inputs % GROUP // SPAN, FORM[3])
    values = tl.reshape(_values(codes, FORM[1], FORM[2]), [rows.shape[0], DEPTH // SPAN, SPAN])
    return tl.reshape(values * scale[:, :, None] + offset[:, :, None], [rows.shape[0], DEPTH])


@kernel
def embed(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    COUNT: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """A row of `tokens` has COUNT of them."""
    number = tl.program_id(0).to(tl.int64)
    if number >= live_count(total, skipped, capacity) * COUNT:
        return
    row = tl.minimum(tl.load(tokens + number + tl.arange(0, 1)), TABLE_ROWS - 1)
    first = tl.program_id(1) * _TILE_INPUTS
    values = decode(weight, scales, row, first, _TILE_INPUTS, INPUTS, GROUP, FORM)
    inputs = first + tl.arange(0, _TILE_INPUTS)[None, :]
    places = inputs if order is None else tl.load(order + inputs, mask=inputs < INPUTS)
    values *= tl.load(factors + row)[:, None]
    tl.store(out + number * INPUTS + places, values, mask=inputs < INPUTS)
