// The strips of strips.h for Integers, and what they share with those of the coded formats.
//
// Reduction order: the sum of a group is an exact integer. Those are scaled and added in order.
#pragma once

#include "kernels/matmul/strips.h"

namespace ritorno::RITORNO_ISA {

// Adds one step's products to the sums, which `widened` then finishes.
template <class Format, int Height>
[[gnu::always_inline]] inline void add_step(Ints (&exact)[Height][2], auto codes,
                                            const typename Format::Left* left, int first) {
  asm volatile("" ::: "memory");  // As in multiply_tile.
  const Words right[2] = {codes(0), codes(1)};
#pragma GCC unroll 16
  for (int row = 0; row < Height; ++row) {
    const Words factors = Words{} + load<uint32_t>(left[row].values + first);
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
#ifdef RITORNO_BYTE_DOT
      Ints sum = dot_bytes(right[v], factors, exact[row][v]);
#else
      const Shorts pairs = multiply_byte_pairs(right[v], factors);
      Ints sum = Format::kSumsInShorts ? Ints(Shorts(exact[row][v]) + pairs)
                                       : exact[row][v] + add_pairs(pairs);
#endif
      keep_in_register(sum);
      exact[row][v] = sum;
    }
  }
}

// Adds the products of a chunk's quads [first, first + Quads), each of which is four steps.
// `fetch_ahead(quad)` asks for later weights, and `codes(quad, v)` gives these.
template <class Format, int Quads, int Height>
[[gnu::always_inline]] inline void add_quads(Ints (&exact)[Height][2],
                                             const typename Format::Left* left, int first,
                                             auto fetch_ahead, auto codes) {
#ifdef RITORNO_MMLA
  if constexpr (Height > 1) {
    regroup(exact);
#pragma GCC unroll 4
    for (int quad = first; quad < first + Quads; quad += 2) {
      fetch_ahead(quad);
      fetch_ahead(quad + 1);
      add_blocks(
          exact, [=](int row) { return left[row].values + 4 * quad; },
          [=](int half, int v) __attribute__((always_inline)) { return codes(quad + half, v); });
    }
    return regroup(exact);
  }
#endif
#pragma GCC unroll 8
  for (int quad = first; quad < first + Quads; ++quad) {
    fetch_ahead(quad);
    const auto own = [=](int v) __attribute__((always_inline)) { return codes(quad, v); };
    add_step<Format>(exact, own, left, 4 * quad);
  }
}

template <class Format>
inline Ints widened(Ints sum) {
#ifndef RITORNO_BYTE_DOT
  if (Format::kSumsInShorts) return add_pairs(Shorts(sum));
#endif
  return sum;
}

template <int Bits, int GroupChunks>
struct Strip<Integers<Bits, GroupChunks>> {
  using Format = Integers<Bits, GroupChunks>;
  using Left = typename Format::Left;
  static constexpr int kStreamedRows = kTileHeight;

  Layout<Format> weight;
  int64_t panel, first_chunk, chunks;

  void prepare(int64_t, std::byte*) {}

  template <int Height>
  [[gnu::noinline]] void multiply(const Left* left, Ahead ahead, float* sums) const {
    if (first_chunk == 0) std::fill_n(sums, Height * kPanelColumns, 0.0f);
    const int64_t plane_bytes = weight.plane_bytes;
    const std::byte* steps = weight.step(panel, first_chunk);
    const uint16_t* scales =
        weight.template side<uint16_t>(panel) + first_chunk / GroupChunks * kCell;
    for (const Left* end = left + chunks * Height; left < end; scales += kCell) {
      const Left* const group = left;
      Ints exact[Height][2];
#pragma GCC unroll 16
      for (int row = 0; row < Height; ++row) {
        exact[row][0] = exact[row][1] = Ints{} + (Bits == 8 ? group[row].correction : 0);
      }
      prefetch(scales + 32 * kCell);
      const Left* const group_end = std::min(group + GroupChunks * Height, end);
      do {
        add_quads<Format, kPlanes>(
            exact, left, 0,
            [=](int plane) {
              Ahead{ahead.start, plane_bytes, 0}.fetch<kFetchBytes<Format, Height>>(0, plane);
            },
            [=](int plane, int v) { return Format::codes(steps + plane * plane_bytes, v); });
        left += Height;
        steps += Format::kStepBytes;
        ahead = ahead.after(1);
      } while (GroupChunks > 1 && left < group_end);
#pragma GCC unroll 16
      for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
          const Ints total =
              widened<Format>(exact[row][v]) + (Bits == 4 ? group[row].correction : 0);
          const Floats sum = __builtin_convertvector(total, Floats);
          const Floats scale = BFloat16::decode(scales, v) * group[row].scale;
          float* target = sums + row * kPanelColumns + v * kLanes;
          store(target, multiply_add(sum, scale, load(target)));
        }
      }
    }
  }
};

// Rounds `count` values that share a scale, to chunks that lie `stride` apart. Zeros fill the last.
template <class Format>
inline void round_group(typename Format::Left* chunks, int64_t stride, const float* source,
                        int64_t count) {
  constexpr int kChunkVectors = Format::kDepth / kLanes;
  constexpr int kVectors = Format::kRoundedChunks * kChunkVectors;
  typename Format::Left& target = *chunks;
  Floats values[kVectors], peaks{};
  constexpr int kSums = Format::kSpans;
  Ints is_nan{}, sums[kSums] = {};
  for (int at = 0; at < kVectors; ++at) {
    values[at] = load_first(source + at * kLanes, count - at * kLanes);
    peaks = maximum(absolute(values[at]), peaks);
    if (Format::kLimitsPairs) {
      using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
      const Floats pair_sums = values[at] + Floats(Pairs(values[at]) >> 32);
      peaks = maximum(absolute(pair_sums), peaks);
    }
    is_nan |= values[at] != values[at];
  }
  const float peak = any_lane(is_nan) ? std::numeric_limits<float>::quiet_NaN() : max_lanes(peaks);
  const bool has_codes = peak > 1e-30f && peak < kInfinity;
  for (int at = 0; at < kVectors; ++at) {
    const int chunk = at / kChunkVectors;
    if (chunk && chunk * Format::kDepth >= count) break;
    const Ints codes = has_codes ? round_to_integers(values[at] * (127 / peak)) : Ints{};
    const Halves narrow = __builtin_convertvector(codes, Halves);
    store(chunks[chunk * stride].values + at % kChunkVectors * kLanes,
          __builtin_convertvector(narrow, Quarters));
    sums[at * kSums / kVectors] += codes;
  }
  target.scale = peak * (1.0f / 127);
  for (int span = 0; span < kSums; ++span) {
    const float sum = sum_lanes(__builtin_convertvector(sums[span], Floats));
    if constexpr (IsCoded<Format>) {
      target.corrections[span] = -Format::kOffset * int32_t(sum);
      target.sums[span] = sum * target.scale;
    } else {
      target.correction = -Format::kOffset * int32_t(sum);
    }
  }
}

}  // namespace ritorno::RITORNO_ISA
