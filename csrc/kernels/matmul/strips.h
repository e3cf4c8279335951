// A strip is some chunks of one panel, and multiplies tiles of rows. This is the one for plain
// weights. Each format's sums are the same bits, whichever way a strip takes.
//
// Reduction order: that of multiply_tile.
#pragma once

#include "kernels/formats/packed_matrix.h"
#include "kernels/matmul/multiply.h"

namespace ritorno::RITORNO_ISA {

inline constexpr int kTileHeight = kAccumulators / 2;

// What a tile prefetches while it multiplies: every plane, at so many bytes for each chunk.
struct Ahead {
  const std::byte* start;
  int64_t plane_bytes;
  int64_t chunk_bytes;

  Ahead after(int64_t chunks) const {
    return {start + chunks * chunk_bytes, plane_bytes, chunk_bytes};
  }

  template <int Bytes>
  void fetch(int64_t chunk, int plane) const {
    for (int line = 0; line < Bytes; line += 64) {
      prefetch(start + plane * plane_bytes + chunk * chunk_bytes + line);
    }
  }
};

// A tall tile is short of load slots, and mostly shares the fetching with other tiles.
template <class Format, int Height>
inline constexpr int kFetchBytes = Format::kStepBytes / (Height > kTileHeight / 2 ? 2 : 1);

template <class Format>
struct Strip {
  static constexpr int kStreamedRows = kTileHeight;  // The most that use each weight just once.

  Layout<Format> weight;
  int64_t panel, first_chunk, chunks;

  void prepare(int64_t /* rows */, std::byte* /* spare memory */) {}

  // Sums start from their stored values, unless this is the panel's first strip.
  template <int Height>
  [[gnu::noinline]] void multiply(const typename Format::Left* left, Ahead ahead,
                                  float* sums) const {
    using Stored = typename Format::Cells::Stored;
    const auto* cells = reinterpret_cast<const Stored*>(weight.step(panel, first_chunk));
    const int64_t plane = weight.plane_bytes / sizeof(Stored);
    ahead.plane_bytes = plane * sizeof(Stored);  // Lets the two share their offsets.
    multiply_tile<typename Format::Cells, Height, 2>(
        left->values, chunks,
        [=](int64_t chunk, int pair, int v) {
          return cells + pair * plane + chunk * kPanelStep + v * kCell;
        },
        [=](int64_t chunk, int pair) { ahead.fetch<kFetchBytes<Format, Height>>(chunk, pair); },
        {sums, kPanelColumns}, first_chunk > 0);
  }
};

}  // namespace ritorno::RITORNO_ISA
