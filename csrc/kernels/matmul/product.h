// Some rows times a PackedMatrix: the work of a linear layer, or of one expert.
//
// Layout: the rows are first copied to `left` as left-hand side tiles. A tile of the product is
// then one panel of the weight times one block of rows. Reduction order: that of its strips, for
// one row as for a thousand.
#pragma once

#include "kernels/matmul/coded_strips.h"
#include "kernels/matmul/decoding_strips.h"
#include "kernels/rows/activations.h"
#ifdef RITORNO_AMX
#include "kernels/matmul/amx_strips.h"
#endif

namespace ritorno::RITORNO_ISA {

// output = activation(sums + bias) * scale + residual. With `glu`, the activation is of the
// weight's gate columns and is multiplied by its up columns. Without, a gated weight gives both
// halves.
struct Epilogue {
  Rows<const float> bias;  // With a stride of 0 if all rows share one.
  Activation activation;
  int64_t glu;
  double scale;
  Rows<const float> residual;
  Rows<float> output;
  RITORNO_FIELDS(bias, activation, glu, scale, residual, output)
};

// How a format's products are cut up.
template <class Format>
struct Tiling {
  using Strips = Strip<Format>;
  static constexpr int kHeight = kTileHeight;
  static constexpr int kLeftDepth = Format::kDepth;  // A row of `left` is padded to a multiple.

  template <class... Arguments>
  static void multiply(Strips& strip, int64_t height, Arguments... arguments) {
    with_height<kHeight>(height, [&](auto fixed) { strip.template multiply<fixed>(arguments...); });
  }
};

#ifdef RITORNO_AMX
template <class Format>
  requires std::is_same_v<Format, Plain<BFloat16>> || std::is_same_v<Format, Packed12>
struct Tiling<Format> {
  using Strips = AmxStrip<Format>;
  static constexpr int kHeight = AmxSums::kMostRows;
  static constexpr int kLeftDepth = 2 * kChunk;

  static void multiply(Strips& strip, int64_t height, auto... arguments) {
    strip.multiply(height, arguments...);
  }
};
#endif

// No format's tiles are taller.
inline constexpr int kMostTileHeight = Tiling<Packed12>::kHeight;

template <class Format>
int64_t left_chunks(int64_t depth) {
  return round_up(depth, Tiling<Format>::kLeftDepth) / Format::kDepth;
}

// The bytes that one row takes in `left`.
inline int64_t left_row_bytes(const PackedMatrix& weight) {
  return with_weight_format(weight.format, [&]<class Format>(Format) -> int64_t {
    return left_chunks<Format>(weight.depth) * sizeof(typename Format::Left);
  });
}

struct Product {
  int64_t rows;
  PackedMatrix weight;
  void* left;
  Epilogue epilogue;
  const int32_t* output_rows = nullptr;  // Where each row's result goes, if not in order.

  int tile_height() const {
    return with_weight_format(weight.format,
                              []<class Format>(Format) { return Tiling<Format>::kHeight; });
  }
  EvenSplit row_tiles() const { return EvenSplit(rows, tile_height()); }
  int64_t tile_count(int threads) const;

  template <class Format>
  auto* left_tile(int64_t first_row) const {
    return static_cast<typename Format::Left*>(left) +
           first_row * left_chunks<Format>(weight.depth);
  }

  // Copies the row tiles [begin, end) to `left`.
  template <class Row>
  void pack(int64_t begin, int64_t end, Row row_at) const {
    const EvenSplit tiles = row_tiles();
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t first = tiles.first(tile), height = tiles.size_of(tile);
      const float* inputs[kMostTileHeight];
      for (int64_t row = 0; row < height; ++row) inputs[row] = row_at(first + row);
      pack_rows(first, height, inputs);
    }
  }
  void pack_rows(int64_t first, int64_t height, const float* const* inputs) const;

  // Computes the tiles [begin, end), once all rows are packed.
  void multiply(int64_t begin, int64_t end, const Worker& worker) const;
};

}  // namespace ritorno::RITORNO_ISA
