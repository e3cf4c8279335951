// The formats that hold a quantized file's own codes and scales, with no rounding.
//
// A weight is (value * scale + offset) * factor. A format is one kind of codes, which give the
// value, and one kind of scalings, which give the scale and the offset. The factor is its column's.
// A panel's side data is two vectors of factors, and then the fields of each group of steps.
// ir/coded.py lists the same formats.
#pragma once

#include "kernels/formats/weight_formats.h"

namespace ritorno::RITORNO_ISA {

// A chunk of a panel is 16 slots, each a vector of columns for four steps. The low bits of all the
// slots fill some vectors, and their high bits some more. Each of those lies in a plane of its own,
// or at 8 bits in half of one.
template <int Bits>
struct CodeBits {
  static constexpr int kBits = Bits;
  static constexpr int kLowBits = std::bit_floor(unsigned{Bits}), kHighBits = Bits - kLowBits;
  static constexpr int kStepVectors = Bits == 8 ? 2 : 1;
  static constexpr int kStepBytes = kStepVectors * sizeof(Words);
  static constexpr int kPlaneCount = 2 * Bits / kStepVectors;

  static Words read(const std::byte* chunk, int64_t plane_bytes, int slot) {
    const Words low = load<Words>(chunk + offset(slot * kLowBits / 8, plane_bytes));
    const Words codes = low >> slot * kLowBits % 8 & mask(kLowBits);
    if constexpr (!kHighBits) return codes;
    const Words high = load<Words>(chunk + offset(high_vector(slot), plane_bytes));
    const int down = slot * kHighBits % 8 - kLowBits;
    return codes | ((down < 0 ? high << -down : high >> down) & mask(kHighBits) << kLowBits);
  }

  // The slot's bits must be zeros.
  static void write(std::byte* chunk, int64_t plane_bytes, int slot, Words codes) {
    const auto merge = [&](int vector, Words bits) {
      std::byte* place = chunk + offset(vector, plane_bytes);
      store(place, load<Words>(place) | bits);
    };
    merge(slot * kLowBits / 8, (codes & mask(kLowBits)) << slot * kLowBits % 8);
    if constexpr (kHighBits) {
      merge(high_vector(slot), (codes >> kLowBits & mask(kHighBits)) << slot * kHighBits % 8);
    }
  }

 private:
  static constexpr uint32_t mask(int bits) { return 0x01010101u * ((1 << bits) - 1); }
  static constexpr int high_vector(int slot) { return 2 * kLowBits + slot * kHighBits / 8; }
  static constexpr int64_t offset(int vector, int64_t plane_bytes) {
    return vector / kStepVectors * plane_bytes + vector % kStepVectors * sizeof(Words);
  }
};

// Codes become the bytes that are multiplied. Those are the values plus kOffset, up to kMost.
template <int Bits, int Zero = 0>
struct Linear : CodeBits<Bits> {
  static constexpr bool kIsSigned = Bits == 8 && kByteOffset == 0;
  static constexpr int kOffset = Zero - 128 * kIsSigned, kMost = (1 << Bits) - 1;

  static Words bytes(Words codes) { return kIsSigned ? codes ^ 0x80808080 : codes; }
};

template <int Offset, int... Values>
struct Listed : CodeBits<std::bit_width(sizeof...(Values) - 1)> {
  static constexpr bool kIsSigned = Offset == 0;
  static constexpr int kOffset = Offset, kMost = std::max({Values...}) + Offset;
  static constexpr uint8_t kBytes[16] = {uint8_t(Values + Offset)...};

  static Words bytes(Words codes) { return look_up(codes, kBytes); }
};

using DoubledE2m1 = Listed<12, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;
using Ternary = Listed<9, -7, 1, 9, 0, -9, -1, 7, 0>;
using ThreeSizes = Listed<43, 8, 25, 43, 0, -8, -25, -43, 0>;
using EightSizes = Listed<62, 4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62>;
using Odd = Listed<15, 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15>;
using NonLinear =
    Listed<kByteOffset, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

// A group's 16-bit fields for one vector of columns. They lie as [field][vector][lane].
struct Fields {
  static constexpr int kBytes = 2 * sizeof(Halves);

  std::byte* group;
  int v;

  std::byte* at(int field) const { return group + field * kBytes + v * sizeof(Halves); }
  Words words(int field) const { return widen_halves(load<Halves>(at(field))); }
  Floats float16(int field) const { return from_float16(load<Halves>(at(field))); }
  Floats number(int field, int first_bit, int bits) const {
    return __builtin_convertvector(Ints(words(field) >> first_bit & ((1 << bits) - 1)), Floats);
  }
  Floats signed_byte(int field, int byte) const {
    return __builtin_convertvector(Ints(words(field) << (24 - 8 * byte)) >> 24, Floats);
  }
};

struct Scaling {
  Floats scale, offset = {};
};

// A span is the part of a chunk that has one scaling. `of` takes the chunk's number in its group.
template <int FieldCount, int Spans, bool HasOffset>
struct Scalings {
  static constexpr int kFields = FieldCount, kSpans = Spans;
  static constexpr bool kHasOffset = HasOffset;
};

struct HalfScale : Scalings<1, 1, false> {
  static Scaling of(Fields fields, int, int) { return {fields.float16(0)}; }
};

struct HalfScaleAndOffset : Scalings<2, 1, true> {
  static Scaling of(Fields fields, int, int) { return {fields.float16(0), fields.float16(1)}; }
};

// A float32 whose last 12 bits are the zero point. They are free, since it was saved in 16 bits.
struct ZeroPoint : Scalings<2, 1, true> {
  static Scaling of(Fields fields, int, int) {
    const Floats scale = Floats(fields.words(1) << 16 | (fields.words(0) & 0xf000));
    return {scale, -scale * fields.number(0, 0, 12)};
  }
};

// In these four a group of 256 has float16 units, of which its spans take small multiples.
struct ByteScalesAndOffsets : Scalings<10, 1, true> {
  static Scaling of(Fields fields, int chunk, int) {
    return {fields.float16(0) * fields.number(2 + chunk, 0, 8),
            fields.float16(1) * fields.number(2 + chunk, 8, 8)};
  }
};

struct NibbleScalesAndOffsets : Scalings<10, 2, true> {
  static Scaling of(Fields fields, int chunk, int span) {
    return {fields.float16(0) * fields.number(2 + chunk, 8 * span, 4),
            fields.float16(1) * fields.number(2 + chunk, 8 * span + 4, 4)};
  }
};

template <int Spans>
struct ByteScales : Scalings<1 + 4 * Spans, Spans, false> {
  static Scaling of(Fields fields, int chunk, int span) {
    const int number = chunk * Spans + span;
    return {fields.float16(0) * fields.signed_byte(1 + number / 2, number % 2)};
  }
};

// Two chunks' exponents. The least stands for 0 and not 2^-127, on which processors may stall.
struct PowersOfTwo : Scalings<1, 1, false> {
  static Scaling of(Fields fields, int chunk, int) {
    return {Floats((fields.words(0) >> 8 * chunk & 0xff) << 23)};
  }
};

struct Float8Scales : Scalings<1, 2, false> {
  static Scaling of(Fields fields, int, int span) {
    return {Float8::Cells::decode(load<Halves>(fields.at(0)), span) * 256};
  }
};

template <class Codes, class ItsScalings>
struct Coded : Codes, ItsScalings {
  using ItsScalings::kHasOffset, ItsScalings::kSpans;

  static constexpr int kDepth = 32, kRoundedChunks = 1;
  static constexpr int kGroupBytes = ItsScalings::kFields * Fields::kBytes;
  static constexpr int kFactorBytes = 2 * sizeof(Floats);
#ifdef RITORNO_BYTE_DOT
  static constexpr bool kLimitsPairs = false, kSumsInShorts = false;
#else
  // As in Integers.
  static constexpr bool kLimitsPairs = Codes::kMost > 128 && !Codes::kIsSigned;
  static constexpr bool kSumsInShorts = Codes::kMost * 127 * (kPlanes / kSpans * 2) < 1 << 15;
#endif
  struct Left {
    int8_t values[kDepth];
    float scale;
    int32_t corrections[kSpans];  // They take kOffset out of the sums again.
    float sums[kSpans];           // Of the values, scaled.
  };

  static constexpr int64_t side_bytes(int64_t groups) {
    return kFactorBytes + groups * kGroupBytes;
  }
};

// The ones that quantize.cpp can make.
template <int Bits>
using TwoLevel = Coded<Linear<Bits>, ByteScalesAndOffsets>;

template <class Format>
concept IsCoded = requires { Format::kFields; };

template <class Function>
inline auto with_weight_format(FormatName name, Function function) {
  using enum FormatName;
  if (name == packed) return function(Packed12{});
  if (name == fp8) return function(Float8{});
  if (name == int8) return function(Integers<8>{});
  if (name == int8_wide) return function(Integers<8, 4>{});
  if (name == int4) return function(Integers<4>{});
  if (name == uint8) return function(Coded<Linear<8>, ZeroPoint>{});
  if (name == uint4) return function(Coded<Linear<4>, ZeroPoint>{});
  if (name == mxfp4) return function(Coded<DoubledE2m1, PowersOfTwo>{});
  if (name == nvfp4) return function(Coded<DoubledE2m1, Float8Scales>{});
  if (name == q4_0) return function(Coded<Linear<4, 8>, HalfScale>{});
  if (name == q5_0) return function(Coded<Linear<5, 16>, HalfScale>{});
  if (name == q8_0) return function(Coded<Linear<8, 128>, HalfScale>{});
  if (name == q4_1) return function(Coded<Linear<4>, HalfScaleAndOffset>{});
  if (name == q5_1) return function(Coded<Linear<5>, HalfScaleAndOffset>{});
  if (name == q2_k) return function(Coded<Linear<2>, NibbleScalesAndOffsets>{});
  if (name == q3_k) return function(Coded<Linear<3, 4>, ByteScales<2>>{});
  if (name == q4_k) return function(TwoLevel<4>{});
  if (name == q5_k) return function(TwoLevel<5>{});
  if (name == q6_1) return function(TwoLevel<6>{});
  if (name == q6_k) return function(Coded<Linear<6, 32>, ByteScales<2>>{});
  if (name == iq1_s) return function(TwoLevel<2>{});
  if (name == iq1_m) return function(Coded<Ternary, ByteScales<2>>{});
  if (name == iq2) return function(Coded<ThreeSizes, ByteScales<2>>{});
  if (name == iq3_xxs) return function(Coded<EightSizes, ByteScales<1>>{});
  if (name == iq3_s) return function(Coded<Odd, ByteScales<1>>{});
  if (name == iq4_nl) return function(Coded<NonLinear, HalfScale>{});
  if (name == iq4_xs) return function(Coded<NonLinear, ByteScales<1>>{});
  return with_format(name, [&]<class Format>(Format) { return function(Plain<Format>{}); });
}

}  // namespace ritorno::RITORNO_ISA
