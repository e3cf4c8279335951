// Storage formats for the right-hand side of a product: weights, keys and values.
//
// All are stored as cells. A cell holds two consecutive steps of the reduction (a pair) for kLanes
// output columns. A format says how a cell is ordered and how it decodes.
#pragma once

#include <bit>
#include <type_traits>

#include "kernels/views.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {

inline constexpr int kCell = 2 * kLanes;  // Elements.
// Reductions are zero-padded to whole chunks.
inline constexpr int kChunk = 16;
inline constexpr int kPairsPerChunk = kChunk / 2;

struct Float32 {
  using Stored = float;
  using Operand = float;  // What the left-hand side is converted to.

  static constexpr int place(int half, int lane) { return half * kLanes + lane; }
  static Floats decode(const Stored* cell, int half) { return load(cell + half * kLanes); }
  static void encode(Stored* target, Floats values) { store(target, values); }
  static float widen(Stored value) { return value; }
};

struct Float16 {
  using Stored = uint16_t;
  using Operand = float;

  static constexpr int place(int half, int lane) { return half * kLanes + lane; }
  static Floats decode(const Stored* cell, int half) {
    return from_float16(load<Halves>(cell + half * kLanes));
  }
  static void encode(Stored* target, Floats values) { store(target, to_float16(values)); }
  static float widen(Stored value) { return from_float16(Halves{value})[0]; }
};

// A lane holds both halves of its pair: the order that dot-product instructions take, and one that
// widens with a shift or a mask elsewhere.
struct BFloat16 {
  using Stored = uint16_t;
#ifdef RITORNO_BF16_DOT
  using Operand = uint16_t;
#else
  using Operand = float;
#endif

  static constexpr int place(int half, int lane) { return 2 * lane + half; }
  static Words pairs(const Stored* cell) { return load<Words>(cell); }
  static Words pairs(Words cell) { return cell; }
  static Floats decode(auto cell, int half) {
    return Floats(half ? pairs(cell) & 0xffff0000u : pairs(cell) << 16);
  }
  static void encode(Stored* target, Floats values) {
    const Words bits = Words(values);
    const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Words narrow = values == values ? nearest_even : Words{} + 0x7fc0;
    store(target, __builtin_convertvector(narrow, Halves));
  }
  static float widen(Stored value) { return std::bit_cast<float>(uint32_t{value} << 16); }
};

inline constexpr bool kHasPairDot = std::is_same_v<BFloat16::Operand, uint16_t>;

// The first three and int8 are also formats of the KV cache. weight_formats.h and coded_formats.h
// have the others.
RITORNO_ENUM(FormatName, float32, float16, bfloat16, packed, fp8, int8, int4, uint8, uint4, mxfp4,
             nvfp4, q4_0, q5_0, q8_0, q4_1, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs,
             q6_1, int8_wide, iq1_s, iq1_m, iq2, iq3_xxs, iq3_s)

template <class Function>
inline auto with_format(FormatName name, Function function) {
  if (name == FormatName::float32) return function(Float32{});
  if (name == FormatName::float16) return function(Float16{});
  return function(BFloat16{});
}

inline void store_operand(float* target, Floats values) { store(target, values); }
inline void store_operand(uint16_t* target, Floats values) {
#ifdef __AVX512BF16__
  // It drops subnormals, so it cannot encode a weight. The dot product would drop them here anyway.
  store(target, _mm512_cvtneps_pbh(values));
#else
  BFloat16::encode(target, values);
#endif
}

}  // namespace ritorno::RITORNO_ISA
