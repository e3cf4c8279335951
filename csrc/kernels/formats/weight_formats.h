// How a weight matrix may be encoded. packed_matrix.h says where its steps and side data lie.
//
// A step is one plane's share of one chunk of one panel: two vectors of output columns, for two
// steps of the reduction, or in the integer formats for four. `Left` is one row's chunk of the
// left-hand side.
#pragma once

#include "kernels/formats/formats.h"

namespace ritorno::RITORNO_ISA {

inline constexpr int kPlanes = kPairsPerChunk;
inline constexpr int kPanelColumns = 2 * kLanes;
inline constexpr int kPanelStep = 2 * kCell;  // Elements.

// A step is two cells.
template <class Format>
struct Plain {
  using Cells = Format;
  struct Left {
    typename Format::Operand values[kChunk];
  };
  static constexpr int kDepth = kChunk;
  static constexpr int kPlaneCount = kPlanes;
  static constexpr int kStepBytes = kPanelStep * sizeof(typename Format::Stored);

  static constexpr int64_t side_bytes(int64_t) { return 0; }
};

// Bfloat16 in 12 bits, with no loss: an exponent is one of the 16 from its panel's base up. A
// weight outside that window is a miss, and is listed whole.
//
// A step is a vector of 16-bit words and half a vector of bytes. A word is the first cell's weight,
// with the second's exponent in the four bits that this frees. A byte is the rest of the second.
struct Packed12 : Plain<BFloat16> {
  struct Side {
    uint32_t first_miss;
    uint32_t base;  // In place, as the bits of a bfloat16.
  };
  struct Miss {
    uint32_t place;  // In the panel's cells, taken as [chunk][pair][vector][element].
    uint32_t bits;
  };
  static constexpr int kStepBytes = 3 * kCell;
  static constexpr uint32_t kNoMoreMisses = ~0u;

  static constexpr int64_t side_bytes(int64_t) { return sizeof(Side); }

  static Words cell(const std::byte* step, int v, Shorts base) {
    const Shorts words = load<Shorts>(step);
    if (v == 0) return Words((words & 0x87ff) + base);
    return Words(((widen_bytes(step + 2 * kCell) & 0x807f) | (words >> 4 & 0x0780)) + base);
  }
};

// E4M3, with a float32 scale for each column's group of 128 steps. A lane's two bytes are its pair.
// Moved into a float16, a code is exactly its value over 256, so the scales are stored times 256.
struct Float8 : Plain<BFloat16> {
  struct Cells {
    using Operand = BFloat16::Operand;

    static Floats decode(Halves codes, int half) {
      using Signed = int16_t __attribute__((vector_size(sizeof(Halves))));
      return from_float16(Halves(Signed(half ? codes : codes << 8) >> 1) & 0xbf80);
    }
    static Words pairs(Halves codes) {
      return Words(decode(codes, 0)) >> 16 | Words(decode(codes, 1));
    }
  };
  static constexpr int kStepBytes = 2 * kCell;
  static constexpr int kGroupChunks = 128 / kChunk;

  static constexpr int64_t side_bytes(int64_t chunks) {
    return divide_up(chunks, kGroupChunks) * kPanelColumns * sizeof(float);
  }

  static Halves cell(const std::byte* step, int v) { return load<Halves>(step + v * kCell); }
};

// Integers of so many bits, with a scale for each column's group of chunks of 32 steps: a BFloat16
// cell whose halves are the two vectors. A row's group is rounded to 8 bits, with a scale of its
// own, which its first chunk holds. The last group may be short.
//
// A lane holds four steps. In 8 bits a step is two vectors; in 4 bits it is one, with the second
// vector's codes in the upper nibbles.
template <int Bits, int GroupChunks = 1>
struct Integers {
  static constexpr int kBits = Bits;
  static constexpr int kDepth = 32;
  static constexpr int kRoundedChunks = GroupChunks;
  static constexpr int kPlaneCount = kPlanes;
  static constexpr int kSpans = 1;
  static constexpr int kStepBytes = kLanes * Bits;
  static constexpr int kOffset = Bits == 4 ? 8 : kByteOffset;  // Added to every code.
#ifdef RITORNO_BYTE_DOT
  static constexpr bool kLimitsPairs = false;
#else
  // Two products are summed in 16 bits. They fit if the row's scale holds each pair's sum to 128.
  static constexpr bool kLimitsPairs = kOffset == 128;
#endif
  struct Left {
    int8_t values[kDepth];
    float scale;
    int32_t correction;  // Takes kOffset out of a sum again.
  };

  static constexpr int64_t side_bytes(int64_t chunks) {
    return divide_up(chunks, GroupChunks) * sizeof(Words);
  }

  // Of a code in its lane.
  static constexpr int shift(int step, int v) { return 8 * (step % 4) + (Bits == 4 ? 4 * v : 0); }
  static constexpr int vector_offset(int v) { return Bits == 4 ? 0 : v * sizeof(Words); }

  // Without a byte dot product, a whole chunk of nibbles' products fits 16 bits.
  static constexpr bool kSumsInShorts = Bits == 4;

  static Words codes(const std::byte* step, int v) {
    const Words words = load<Words>(step + vector_offset(v));
    return Bits == 4 ? words >> 4 * v & 0x0f0f0f0f : words;
  }
};

template <class Format>
concept IsInteger = requires { Format::kBits; };

}  // namespace ritorno::RITORNO_ISA
