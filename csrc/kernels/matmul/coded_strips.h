// The strips of strips.h for the coded formats.
//
// Reduction order: the sum of a span is an exact integer. In order, each of those is scaled and
// added, and then the span's offset is. The factor comes last.
#pragma once

#include "kernels/matmul/integer_strips.h"

namespace ritorno::RITORNO_ISA {

template <IsCoded Format>
struct Strip<Format> {
  using Left = typename Format::Left;
  // With 32 registers, so many rows keep both their integer and their float sums in them.
  static constexpr int kStreamedRows = 6;
  static constexpr int kSpanQuads = Format::kDepth / 4 / Format::kSpans;

  Layout<Format> weight;
  int64_t panel, first_chunk, chunks;

  void prepare(int64_t, std::byte*) {}

  template <int Height>
  void multiply(const Left* left, Ahead ahead, float* sums) const {
    if constexpr (Height <= kStreamedRows) {
      multiply_rows<Height>(left, Height, ahead, sums);
    } else {
      constexpr int kHalf = Height / 2;
      ahead.chunk_bytes = divide_up(ahead.chunk_bytes, 2);
      multiply_rows<kHalf>(left, Height, ahead, sums);
      multiply_rows<Height - kHalf>(left + kHalf, Height, ahead.after(chunks),
                                    sums + kHalf * kPanelColumns);
    }
  }

  template <int Height>
  [[gnu::noinline]] void multiply_rows(const Left* left, int64_t tile_height, Ahead ahead,
                                       float* stored) const {
    Floats sums[Height][2];
    each_sum<Height>([&](int row, int v) {
      sums[row][v] = first_chunk ? load(stored + row * kPanelColumns + v * kLanes) : Floats{};
    });
    ahead.plane_bytes = weight.plane_bytes;  // Lets the two share their offsets.
    const std::byte* steps = weight.step(panel, first_chunk);
    std::byte* group = weight.group_at(panel, first_chunk);
    const int group_chunks = weight.group / Format::kDepth;
    int in_group = weight.chunk_in_group(first_chunk);
    for (const Left* end = left + chunks * tile_height; left < end; left += tile_height) {
      // No format has more than two fields for each chunk.
      for (int line = 0; line < 2 * Fields::kBytes; line += 64) {
        prefetch(group + 1536 + in_group * Format::kGroupBytes / 8 + line);
      }
#pragma GCC unroll 2
      for (int span = 0; span < Format::kSpans; ++span) {
        Ints exact[Height][2];
        sum_span<Height>(exact, steps, left, span, ahead);
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
          const Scaling scaling = Format::of({group, v}, in_group, span);
#pragma GCC unroll 8
          for (int row = 0; row < Height; ++row) {
            const Floats sum = __builtin_convertvector(exact[row][v], Floats);
            add_product(sums[row][v], sum, scaling.scale * left[row].scale);
            if constexpr (Format::kHasOffset) {
              add_product(sums[row][v], scaling.offset, broadcast(left[row].sums[span]));
            }
          }
        }
      }
      if (++in_group == group_chunks) {
        group += Format::kGroupBytes;
        in_group = 0;
      }
      steps += Format::kStepBytes;
      ahead = ahead.after(1);
    }
    const bool is_last = first_chunk + chunks == weight.chunks;
    const float* factors = weight.template side<float>(panel);
    each_sum<Height>([&](int row, int v) {
      const Floats factor = is_last ? load(factors + v * kLanes) : broadcast(1);
      store(stored + row * kPanelColumns + v * kLanes, sums[row][v] * factor);
    });
  }

 private:
  template <int Height>
  [[gnu::always_inline]] static void each_sum(auto function) {
#pragma GCC unroll 12
    for (int at = 0; at < 2 * Height; ++at) function(at / 2, at % 2);
  }

  template <int Height>
  [[gnu::always_inline]] static void sum_span(Ints (&exact)[Height][2], const std::byte* steps,
                                              const Left* left, int span, Ahead ahead) {
    const auto correction = [&](int row) {
      return Format::kOffset ? left[row].corrections[span] : 0;
    };
    each_sum<Height>([&](int row, int v) {
      exact[row][v] = Ints{} + (Format::kSumsInShorts ? 0 : correction(row));
    });
    const auto fetch_ahead = [=](int quad) __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int plane = quad; plane < Format::kPlaneCount; plane += kPlanes) {
        ahead.fetch<Format::kStepBytes>(0, plane);
      }
    };
    const auto codes = [=](int quad, int v) __attribute__((always_inline)) {
      return Format::bytes(Format::read(steps, ahead.plane_bytes, 2 * quad + v));
    };
    add_quads<Format, kSpanQuads>(exact, left, span * kSpanQuads, fetch_ahead, codes);
    if constexpr (Format::kSumsInShorts) {
      each_sum<Height>([&](int row, int v) {
        exact[row][v] = widened<Format>(exact[row][v]) + correction(row);
      });
    }
  }
};

}  // namespace ritorno::RITORNO_ISA
