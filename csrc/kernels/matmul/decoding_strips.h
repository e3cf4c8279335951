// The strips of strips.h for Packed12 and Float8. They decode as they multiply a few rows. For
// more, they decode once, to a stage that the tiles share.
//
// Reduction order: that of multiply_tile. In Float8, each group's chain starts afresh, and is then
// scaled and added.
#pragma once

#include "kernels/matmul/strips.h"

namespace ritorno::RITORNO_ISA {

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

template <class Reader>
inline void stage_chunk(Reader& reader, uint16_t* target) {
#pragma GCC unroll 8
  for (int pair = 0; pair < kPairsPerChunk; ++pair) reader.stage_pair(pair, target);
}

// Whether the first tile decodes one chunk ahead of its own products, and ends one past the strip.
// Measured: it pays with dot products and with AVX-512, and AVX2 has too few registers for it.
inline constexpr bool kDecodesAhead = kHasPairDot || kLanes == 16;

// A strip as BFloat16 cells: [chunk][pair][vector].
template <class Reader>
class StagedStrip {
 public:
  explicit operator bool() const { return cells_; }

  void open(std::byte* memory, Reader reader, int64_t chunks) {
    uint16_t* const cells = cells_ = reinterpret_cast<uint16_t*>(memory);
    const int64_t ready = ready_ = kDecodesAhead ? 1 : chunks;
    for (int64_t chunk = 0; chunk < ready; ++chunk)
      stage_chunk(reader, cells + chunk * kStagedChunk);
    reader_ = reader;
  }

  // Of the chunks [first, first + count). The first tile takes them all, in order.
  template <int Height>
  void multiply(const Packed12::Left* left, int64_t first, int64_t count, Ahead ahead, float* sums,
                bool resume) {
    left += first * Height;
    ahead = ahead.after(first);
    uint16_t* cells = cells_ + first * kStagedChunk;
    if constexpr (kDecodesAhead) {
      if (first + 1 == ready_)
        return multiply_and_decode<Height>(left, cells, count, ahead, sums, resume);
    }
    multiply_staged<Height, 1>(left, cells, count, ahead, sums, resume);
  }

 private:
  template <int Height>
  [[gnu::noinline]] void multiply_and_decode(const Packed12::Left* left, uint16_t* cells,
                                             int64_t chunks, Ahead ahead, float* sums,
                                             bool resume) {
    Reader reader = reader_;  // Or every store might change it.
    ahead.plane_bytes = reader.plane_bytes();
    multiply_tile<BFloat16, Height, 2>(
        left->values, chunks,
        [=](int64_t chunk, int pair, int v) {
          return cells + chunk * kStagedChunk + pair * kPanelStep + v * kCell;
        },
        [=, &reader](int64_t chunk, int pair) {
          ahead.fetch<Reader::kStepBytes>(chunk, pair);
          reader.stage_pair(pair, cells + (chunk + 1) * kStagedChunk);
        },
        {sums, kPanelColumns}, resume);
    reader_ = reader;
    ready_ += chunks;
  }

  uint16_t* cells_ = nullptr;
  int64_t ready_ = 0;  // Chunks.
  Reader reader_{};
};

// Reads one panel's chunks in ascending order.
class Packed12Reader {
 public:
  static constexpr int kStepBytes = Packed12::kStepBytes;

  Packed12Reader() = default;
  Packed12Reader(const Layout<Packed12>& weight, int64_t panel, int64_t first_chunk)
      : chunk(first_chunk), steps_(weight.step(panel, 0)), plane_bytes_(weight.plane_bytes) {
    const Packed12::Side side = *weight.side<Packed12::Side>(panel);
    base_ = Shorts{} + uint16_t(side.base);
    miss_ = weight.misses() + side.first_miss;
    prefetch(miss_ + 8);
    while (next_missing_chunk() < first_chunk) ++miss_;
  }

  int64_t plane_bytes() const { return plane_bytes_; }
  int64_t next_missing_chunk() const { return miss_->place / kStagedChunk; }
  const std::byte* step(int64_t chunk, int pair) const {
    return steps_ + pair * plane_bytes_ + chunk * Packed12::kStepBytes;
  }
  // Right but for the misses.
  Words cell(int64_t chunk, int pair, int v) const {
    return Packed12::cell(step(chunk, pair), v, base_);
  }

  // The last pair completes the chunk, and moves on to the next.
  [[gnu::always_inline]] void stage_pair(int pair, uint16_t* target) {
    const Words one = cell(chunk, pair, 0), other = cell(chunk, pair, 1);
    store(target + pair * kPanelStep, one);
    store(target + pair * kPanelStep + kCell, other);
    if (pair < kPairsPerChunk - 1) return;
    for (; next_missing_chunk() == chunk; ++miss_) {
      target[miss_->place % kStagedChunk] = uint16_t(miss_->bits);
    }
    ++chunk;
  }

  int64_t chunk;  // The next to be staged.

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
  StagedStrip<Packed12Reader> stage{};

  void prepare(int64_t rows, std::byte* spare) {
    if (rows > kStreamedRows) stage.open(spare, {weight, panel, first_chunk}, chunks);
  }

  template <int Height>
  void multiply(const Packed12::Left* left, Ahead ahead, float* sums) {
    if (stage) return stage.multiply<Height>(left, 0, chunks, ahead, sums, first_chunk > 0);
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
      for (int at = 0; at < Panels; ++at) {
        readers[at].chunk = end;
        stage_chunk(readers[at], cells[at]);
      }
      multiply_staged<Height, Panels>(left + end * Height, cells[0], 1, ahead.after(end), sums,
                                      true);
      first = end + 1;
    }
  }
};

struct Float8Reader {
  static constexpr int kStepBytes = Float8::kStepBytes;

  const std::byte* step;
  int64_t plane;

  int64_t plane_bytes() const { return plane; }

  [[gnu::always_inline]] void stage_pair(int pair, uint16_t* target) {
    for (int v = 0; v < 2; ++v) {
      store(target + pair * kPanelStep + v * kCell,
            Float8::Cells::pairs(Float8::cell(step + pair * plane, v)));
    }
    if (pair == kPairsPerChunk - 1) step += kStepBytes;
  }
};

template <>
struct Strip<Float8> {
  static constexpr int kStreamedRows = kMostDecodingRows;

  Layout<Float8> weight;
  int64_t panel, first_chunk, chunks;  // A strip starts with a group.
  StagedStrip<Float8Reader> stage{};

  void prepare(int64_t rows, std::byte* spare) {
    if (rows <= kStreamedRows) return;
    stage.open(spare, {weight.step(panel, first_chunk), weight.plane_bytes}, chunks);
  }

  template <int Height>
  void multiply(const Float8::Left* left, Ahead ahead, float* sums) {
    if (stage) {
      return each_group<Height, 1>(sums, 0, [&](int64_t first, int64_t count, float* own) {
        stage.multiply<Height>(left, first, count, ahead, own, false);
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
