// The strips of strips.h for bfloat16 weights, plain or packed, on AMX.
//
// Layout: AMX takes two chunks at a time, with their 16 pairs evenly spaced, so the first tile of
// rows copies or decodes the weights to a stage. The left-hand side has chunks twice as deep.
// Reduction order: the instruction's own within two chunks, and those in order. One row goes the
// same way as many, since a dot product would give other bits.
#pragma once

#include "kernels/matmul/decoding_strips.h"
#include "simd/amx.h"

namespace ritorno::RITORNO_ISA {

// The sums of up to 32 rows by one panel, in four registers.
class AmxSums {
 public:
  static constexpr int kMostRows = 2 * amx::kRows;

  AmxSums() = default;
  AmxSums(const AmxSums&) = delete;
  ~AmxSums() { amx::release(); }

  // They start from the values in `stored`, or from zero if it is null.
  void start(int height, const float* stored) {
    if (height != height_) configure(height);
    each_half([=]<int Half>() {
      if (stored) {
        amx::load_rows<2 * Half>(stored + Half * kHalfSums, kSumsStride);
        amx::load_rows<2 * Half + 1>(stored + Half * kHalfSums + kLanes, kSumsStride);
      } else {
        amx::zero<2 * Half>();
        amx::zero<2 * Half + 1>();
      }
    });
  }

  // `cells` is two staged chunks.
  void add(const uint16_t* left, const uint16_t* cells) const {
    amx::load_rows<kRight>(cells, kPanelStep * sizeof(uint16_t));
    amx::load_rows<kRight + 1>(cells + kCell, kPanelStep * sizeof(uint16_t));
    each_half([=]<int Half>() {
      amx::load_rows<kLeft + Half>(left + Half * amx::kRows * 2 * kChunk, amx::kRowBytes);
      amx::add_products<2 * Half, kLeft + Half, kRight>();
      amx::add_products<2 * Half + 1, kLeft + Half, kRight + 1>();
    });
  }

  void finish(float* stored) const {
    each_half([=]<int Half>() {
      amx::store_rows<2 * Half>(stored + Half * kHalfSums, kSumsStride);
      amx::store_rows<2 * Half + 1>(stored + Half * kHalfSums + kLanes, kSumsStride);
    });
  }

 private:
  static constexpr int kLeft = 4, kRight = 6;  // Each is the first of two registers.
  static constexpr int kHalfSums = amx::kRows * kPanelColumns;
  static constexpr int kSumsStride = kPanelColumns * sizeof(float);

  void configure(int height) {
    amx::Shapes shapes;
    for (int half = 0; half < 2; ++half) {
      const int rows = std::clamp(height - half * amx::kRows, 0, amx::kRows);
      for (const int name : {2 * half, 2 * half + 1, kLeft + half}) shapes.set(name, rows);
      shapes.set(kRight + half, amx::kRows);
    }
    amx::configure(shapes);
    height_ = height;
  }

  void each_half(auto function) const {
    function.template operator()<0>();
    if (height_ > amx::kRows) function.template operator()<1>();
  }

  int height_ = 0;
};

// Reads one panel's chunks in ascending order, as Packed12Reader does.
struct PlainReader {
  const std::byte* step;
  int64_t plane_bytes;

  PlainReader(const Layout<Plain<BFloat16>>& weight, int64_t panel, int64_t first_chunk)
      : step(weight.step(panel, first_chunk)), plane_bytes(weight.plane_bytes) {}

  void stage_pair(int pair, uint16_t* target) {
    constexpr int kBytes = Plain<BFloat16>::kStepBytes;
    std::memcpy(target + pair * kPanelStep, step + pair * plane_bytes, kBytes);
    if (pair == kPairsPerChunk - 1) step += kBytes;
  }
};

template <class Format>
class AmxStrip {
 public:
  static constexpr int kStreamedRows = AmxSums::kMostRows;

  // The first chunk is an even one.
  AmxStrip(const Layout<Format>& weight, int64_t panel, int64_t first_chunk, int64_t chunks)
      : reader_(weight, panel, first_chunk), chunks_(chunks), resumes_(first_chunk > 0) {}

  // A stage that one tile reads once is a ring, which stays in the first-level cache.
  void prepare(int64_t rows, std::byte* spare) {
    stage_ = reinterpret_cast<uint16_t*>(spare);
    ring_mask_ = rows <= kStreamedRows ? 7 : -1;
    stage_two_chunks();
  }

  void multiply(int height, const typename Format::Left* left, Ahead ahead, float* stored) {
    sums_.start(height, resumes_ ? stored : nullptr);
    for (int64_t chunk = 0; chunk < chunks_; chunk += 2, left += 2 * height) {
      for (int plane = 0; plane < kPlanes; ++plane) {
        for (int64_t at = 0; at < 2 * ahead.chunk_bytes; at += 64) {
          prefetch(ahead.after(chunk).start + plane * ahead.plane_bytes + at);
        }
      }
      // One round ahead, so that AMX does not wait for the stores.
      if (staged_ < chunks_) stage_two_chunks();
      sums_.add(left->values, staged(chunk));
    }
    sums_.finish(stored);
  }

 private:
  uint16_t* staged(int64_t chunk) const { return stage_ + (chunk & ring_mask_) * kStagedChunk; }

  void stage_two_chunks() {
    auto reader = reader_;  // Or every store might change it.
    stage_chunk(reader, staged(staged_));
    if (staged_ + 1 < chunks_) {
      stage_chunk(reader, staged(staged_ + 1));
    } else {
      std::fill_n(staged(staged_ + 1), kStagedChunk, 0);
    }
    reader_ = reader;
    staged_ += 2;
  }

  std::conditional_t<std::is_same_v<Format, Packed12>, Packed12Reader, PlainReader> reader_;
  const int64_t chunks_;
  const bool resumes_;
  AmxSums sums_;
  uint16_t* stage_ = nullptr;
  int64_t ring_mask_ = 0;
  int64_t staged_ = 0;  // Chunks.
};

}  // namespace ritorno::RITORNO_ISA
