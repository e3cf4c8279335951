// A strip is some chunks of one panel. It multiplies tiles of rows, and this file's strips do so in
// floating point. Each format's sums are the same bits, whichever way a strip takes.
//
// Reduction order: that of multiply_tile. In Float8, each group's chain starts afresh, and is then
// scaled and added.
#pragma once

#include "kernels/multiply.h"
#include "kernels/packed_matrix.h"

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

// The narrow formats decode as they multiply a few rows. For more, they decode once to a stage of
// BFloat16 cells: [chunk][pair][vector]. One row takes two panels at a time, since two chains of
// sums alone would leave the multipliers waiting on each other.
inline constexpr int kMostDecodingRows = kTileHeight * 2 / 3;
inline constexpr int kStagedChunk = kPairsPerChunk * kPanelStep;  // Elements.

template <int Height, int Panels>
[[gnu::noinline]] void multiply_staged(const Packed12::Left* left, const uint16_t* stage,
                                       int64_t chunks, Ahead ahead, float* sums, bool resume) {
  multiply_tile<BFloat16, Height, 2 * Panels>(
      left->values, chunks,
      [=](int64_t chunk, int pair, int v) {
        return stage + (chunk * Panels + v / 2) * kStagedChunk + pair * kPanelStep + v % 2 * kCell;
      },
      [=](int64_t chunk, int pair) { ahead.fetch<64>(chunk, pair); }, {sums, kPanelColumns},
      resume);
}

// Reads one panel's chunks in ascending order.
class Packed12Reader {
 public:
  Packed12Reader() = default;
  Packed12Reader(const Layout<Packed12>& weight, int64_t panel, int64_t first_chunk)
      : steps_(weight.step(panel, 0)), plane_bytes_(weight.plane_bytes) {
    const Packed12::Side side = *weight.side<Packed12::Side>(panel);
    base_ = Shorts{} + uint16_t(side.base);
    miss_ = weight.misses() + side.first_miss;
    prefetch(miss_ + 8);
    while (next_missing_chunk() < first_chunk) ++miss_;
  }

  int64_t next_missing_chunk() const { return miss_->place / kStagedChunk; }
  const std::byte* step(int64_t chunk, int pair) const {
    return steps_ + pair * plane_bytes_ + chunk * Packed12::kStepBytes;
  }
  // Right but for the misses.
  Words cell(int64_t chunk, int pair, int v) const {
    return Packed12::cell(step(chunk, pair), v, base_);
  }

  void decode(int64_t first, int64_t chunks, uint16_t* stage) {
    const Packed12Reader self = *this;  // Or every store might change it.
    uint16_t* target = stage;
    for (int64_t chunk = first; chunk < first + chunks; ++chunk) {
#pragma GCC unroll 8
      for (int pair = 0; pair < kPairsPerChunk; ++pair, target += kPanelStep) {
        const Words one = self.cell(chunk, pair, 0), other = self.cell(chunk, pair, 1);
        store(target, one);
        store(target + kCell, other);
      }
    }
    for (; next_missing_chunk() < first + chunks; ++miss_) {
      stage[miss_->place - first * kStagedChunk] = uint16_t(miss_->bits);
    }
  }

 private:
  Shorts base_;
  const std::byte* steps_;
  int64_t plane_bytes_;
  const Packed12::Miss* miss_;
};

template <>
struct Strip<Packed12> {
  static constexpr int kStreamedRows = kMostDecodingRows;

  Layout<Packed12> weight;
  int64_t panel, first_chunk, chunks;
  uint16_t* stage = nullptr;

  void prepare(int64_t rows, std::byte* spare) {
    if (rows <= kStreamedRows) return;
    stage = reinterpret_cast<uint16_t*>(spare);
    Packed12Reader(weight, panel, first_chunk).decode(first_chunk, chunks, stage);
  }

  template <int Height>
  void multiply(const Packed12::Left* left, Ahead ahead, float* sums) const {
    if (stage) return multiply_staged<Height, 1>(left, stage, chunks, ahead, sums, first_chunk > 0);
    if constexpr (Height <= kStreamedRows) stream<Height, 1>(left, ahead, sums, 0);
  }

  // Of whole panels, `apart` from one another.
  template <int Height, int Panels>
  [[gnu::noinline]] void stream(const Packed12::Left* left, Ahead ahead, float* sums,
                                int64_t apart) const {
    std::array<Packed12Reader, Panels> readers;
    for (int at = 0; at < Panels; ++at) readers[at] = {weight, panel + at * apart, 0};
    const int64_t other = apart * chunks * Packed12::kStepBytes;
    for (int64_t first = 0; first < chunks;) {
      int64_t end = chunks;
      for (const auto& reader : readers) end = std::min(end, reader.next_missing_chunk());
      multiply_tile<BFloat16, Height, 2 * Panels>(
          left[first * Height].values, end - first,
          [readers, first](int64_t chunk, int pair, int v) {
            return readers[v / 2].cell(first + chunk, pair, v % 2);
          },
          [ahead = ahead.after(first), other](int64_t chunk, int pair) {
            for (int at = 0; at < Panels; ++at) {
              Ahead{ahead.start + at * other, ahead.plane_bytes, Packed12::kStepBytes}
                  .fetch<Packed12::kStepBytes>(chunk, pair);
            }
          },
          {sums, kPanelColumns}, first > 0);
      if (end == chunks) return;
      alignas(64) uint16_t cells[Panels][kStagedChunk];
      for (int at = 0; at < Panels; ++at) readers[at].decode(end, 1, cells[at]);
      multiply_staged<Height, Panels>(left + end * Height, cells[0], 1, ahead.after(end), sums,
                                      true);
      first = end + 1;
    }
  }
};

template <>
struct Strip<Float8> {
  static constexpr int kStreamedRows = kMostDecodingRows;

  Layout<Float8> weight;
  int64_t panel, first_chunk, chunks;  // A strip starts with a group.
  uint16_t* stage = nullptr;

  void prepare(int64_t rows, std::byte* spare) {
    if (rows <= kStreamedRows) return;
    uint16_t* target = stage = reinterpret_cast<uint16_t*>(spare);
    const Layout<Float8> own = weight;
    for (int64_t chunk = first_chunk; chunk < first_chunk + chunks; ++chunk) {
      const std::byte* step = own.step(panel, chunk);
#pragma GCC unroll 8
      for (int pair = 0; pair < kPairsPerChunk; ++pair, step += own.plane_bytes) {
        for (int v = 0; v < 2; ++v, target += kCell) {
          store(target, Float8::Cells::pairs(Float8::cell(step, v)));
        }
      }
    }
  }

  template <int Height>
  void multiply(const Float8::Left* left, Ahead ahead, float* sums) const {
    if (stage) {
      return each_group<Height, 1>(sums, 0, [&](int64_t first, int64_t count, float* own) {
        multiply_staged<Height, 1>(left + first * Height, stage + first * kStagedChunk, count,
                                   ahead.after(first), own, false);
      });
    }
    if constexpr (Height <= kStreamedRows) stream<Height, 1>(left, ahead, sums, 0);
  }

  template <int Height, int Panels>
  [[gnu::noinline]] void stream(const Float8::Left* left, Ahead ahead, float* sums,
                                int64_t apart) const {
    const int64_t plane = weight.plane_bytes, other = apart * chunks * Float8::kStepBytes;
    each_group<Height, Panels>(sums, apart, [&](int64_t first, int64_t count, float* own) {
      const std::byte *steps = weight.step(panel, first), *next = ahead.after(first).start;
      multiply_tile<Float8::Cells, Height, 2 * Panels>(
          left[first * Height].values, count,
          [=](int64_t chunk, int pair, int v) {
            return Float8::cell(steps + v / 2 * other + pair * plane + chunk * Float8::kStepBytes,
                                v % 2);
          },
          [=](int64_t chunk, int pair) {
            for (int at = 0; at < Panels; ++at) {
              Ahead{next + at * other, plane, Float8::kStepBytes}.fetch<Float8::kStepBytes>(chunk,
                                                                                            pair);
            }
          },
          {own, kPanelColumns}, false);
    });
  }

 private:
  template <int Height, int Panels, class Multiply>
  void each_group(float* sums, int64_t apart, Multiply multiply_group) const {
    for (int64_t first = 0; first < chunks; first += Float8::kGroupChunks) {
      const int64_t group = (first_chunk + first) / Float8::kGroupChunks;
      const float* scales[Panels];
      for (int at = 0; at < Panels; ++at) {
        scales[at] = weight.side<float>(panel + at * apart) + group * kPanelColumns;
        prefetch(scales[at] + 2 * kPanelColumns);
      }
      alignas(64) float own[Height * Panels * kPanelColumns];
      multiply_group(first, std::min<int64_t>(Float8::kGroupChunks, chunks - first), own);
#pragma GCC unroll 24
      for (int at = 0; at < Height * Panels * kPanelColumns; at += kLanes) {
        const Floats scale = load(scales[at / kPanelColumns % Panels] + at % kPanelColumns);
        store(sums + at, multiply_add(load(own + at), scale, group ? load(sums + at) : Floats{}));
      }
    }
  }
};

}  // namespace ritorno::RITORNO_ISA
