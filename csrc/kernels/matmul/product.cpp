#include "kernels/matmul/product.h"

namespace ritorno::RITORNO_ISA {
namespace {

// A block of rows, cut to a depth of 1,280, is about 300 KB. It stays in the second-level cache
// while kPassPanels panels pass over it.
constexpr int64_t kBlockRows = kHasPairDot ? 132 : 60;
constexpr int64_t kBlockDepth = 1280;
constexpr int64_t kCutDepth = 128;  // Strips begin at multiples of it, as groups of scales do.
constexpr int64_t kPassPanels = 8;
// In each plane. Measured: Zen 4 streams a quarter faster at the shorter distance.
constexpr int64_t kStreamAheadBytes = kHasPairDot ? 384 : 1024;
constexpr int64_t kSumsBytes = kPassPanels * kBlockRows * kPanelColumns * sizeof(float);
static_assert(kSumsBytes + (kBlockDepth + kChunk) * kPanelColumns * sizeof(uint16_t) <=
              kWorkspaceBytes);

int64_t output_row(const Product& product, int64_t row) {
  return product.output_rows ? product.output_rows[row] : row;
}

// A panel's outputs are a line or two in each of many rows, which no hardware prefetcher foresees.
void prefetch_outputs(const Product& product, int64_t panel, int64_t first_row, int64_t rows) {
  const Epilogue& epilogue = product.epilogue;
  const int64_t width = product.weight.outputs_per_panel();
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    const int64_t target = output_row(product, row);
    for (int64_t column = panel * width; column < (panel + 1) * width;
         column += 64 / sizeof(float)) {
      prefetch(epilogue.output[target] + column);
      if (epilogue.residual.data) prefetch(epilogue.residual[target] + column);
    }
  }
}

void finish_panel(const Product& product, int64_t panel, int64_t first_row, int64_t rows,
                  const float* sums) {
  const PackedMatrix weight = product.weight;
  const Epilogue epilogue = product.epilogue;
  const float scale = float(epilogue.scale);
  with_activation(epilogue.activation, [&](auto activate) {
    for (int64_t v = 0; v < (epilogue.glu ? 1 : 2); ++v) {
      const int64_t in_half = (weight.gated ? panel : 2 * panel + v) * kLanes;
      const int64_t left = weight.columns - in_half;
      const int64_t column = in_half + (weight.gated ? v * weight.columns : 0);
      if (left <= 0) return;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t target = output_row(product, first_row + row);
        const auto biased = [&](int64_t vector, int64_t bias_column) {
          const Floats sum = load(sums + row * kPanelColumns + vector * kLanes);
          if (!epilogue.bias.data) return sum;
          return sum + load_first(epilogue.bias[target] + bias_column, left);
        };
        Floats value = activate(biased(v, column));
        if (epilogue.glu) value *= biased(1, weight.columns + column);
        value *= scale;
        if (epilogue.residual.data) value += load_first(epilogue.residual[target] + column, left);
        store_first(epilogue.output[target] + column, value, left);
      }
    }
  });
}

// The row tiles of a product, shared out evenly among as few blocks as will hold them. A narrow
// weight takes more blocks if that is what gives each of many threads a few tiles.
EvenSplit blocks_of(const Product& product, int threads) {
  const int64_t tiles = product.row_tiles().count;
  const int64_t wanted = divide_up(3 * threads, product.weight.panels());
  return EvenSplit(tiles,
                   std::clamp<int64_t>(tiles / wanted, 1, kBlockRows / product.tile_height()));
}

// Multiplies one block of rows by the panels [first_panel, end_panel).
template <class Format>
void multiply_pass(const Product& product, int64_t block, int64_t first_panel, int64_t end_panel,
                   const Worker& worker) {
  std::byte* const workspace = worker.workspace;
  using Strips = typename Tiling<Format>::Strips;
  constexpr int64_t kTileSums = Tiling<Format>::kHeight * kPanelColumns;
  const Layout<Format> weight(product.weight);
  const EvenSplit tiles = product.row_tiles(), blocks = blocks_of(product, worker.threads);
  const int64_t first_tile = blocks.first(block), tile_count = blocks.size_of(block);
  // So few rows use each weight once, and just stream whole panels.
  const bool streaming = product.rows <= Strips::kStreamedRows;
  const int64_t cut_chunks =
      streaming ? weight.chunks
                : EvenSplit(divide_up(product.weight.depth, kCutDepth), kBlockDepth / kCutDepth)
                          .size_of(0) *
                      (kCutDepth / Format::kDepth);

  for (int64_t first = 0; first < weight.chunks; first += cut_chunks) {
    const int64_t chunks = std::min(cut_chunks, weight.chunks - first);
    const bool last_cut = first + chunks == weight.chunks;
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      // Each tile of rows fetches its share of the weights that come next.
      Ahead ahead{streaming               ? weight.step(panel, 0) + kStreamAheadBytes
                  : panel + 1 < end_panel ? weight.step(panel + 1, first)
                  : last_cut              ? weight.step(end_panel, 0)
                                          : weight.step(first_panel, first + chunks),
                  weight.plane_bytes, divide_up(Format::kStepBytes, tile_count)};
      float* sums = reinterpret_cast<float*>(workspace) +
                    (chunks < weight.chunks ? panel - first_panel : 0) * tile_count * kTileSums;
      Strips strip{weight, panel, first, chunks};
      strip.prepare(product.rows, workspace + kSumsBytes);

      for (int64_t tile = first_tile; tile < first_tile + tile_count; ++tile) {
        const int64_t first_row = tiles.first(tile), height = tiles.size_of(tile);
        const auto* left = product.left_tile<Format>(first_row) + first * height;
        if (last_cut) prefetch_outputs(product, panel, first_row, height);
        Tiling<Format>::multiply(strip, height, left, ahead, sums);
        if (last_cut) finish_panel(product, panel, first_row, height, sums);
        ahead = ahead.after(chunks);
        sums += kTileSums;
      }
    }
  }
}

// One row by the panels [first_panel, first_panel + 2 * count), one from each half at a time:
// two chains of sums alone would leave the multipliers waiting on each other. A dot product's
// chains are half as long, and then the extra streams cost more than they save.
template <class Format>
void stream_two_panels(const Product& product, int64_t first_panel, int64_t count, float* sums) {
  const Layout<Format> weight(product.weight);
  for (int64_t panel = first_panel; panel < first_panel + count; ++panel) {
    const Ahead ahead{weight.step(panel, 0) + kStreamAheadBytes / 2, weight.plane_bytes,
                      Format::kStepBytes};
    const Strip<Format> strip{weight, panel, 0, weight.chunks};
    strip.template stream<1, 2>(product.left_tile<Format>(0), ahead, sums, count);
    finish_panel(product, panel, 0, 1, sums);
    finish_panel(product, panel + count, 0, 1, sums + kPanelColumns);
  }
}

}  // namespace

int64_t Product::tile_count(int threads) const {
  return blocks_of(*this, threads).count * weight.panels();
}

void Product::pack_rows(int64_t first, int64_t height, const float* const* inputs) const {
  with_weight_format(weight.format, [&]<class Format>(Format) {
    auto* target = left_tile<Format>(first);
    if constexpr (IsInteger<Format>) {
      const int32_t* order = Layout<Format>(weight).order();
      constexpr int64_t kGroup = Format::kRoundedChunks * Format::kDepth;
      for (int64_t step = 0; step < weight.depth; step += kGroup) {
        const int64_t count = std::min(kGroup, weight.depth - step);
        auto* chunks = target + step / Format::kDepth * height;
        for (const float* row : std::span(inputs, height)) {
          float picked[kGroup];
          for (int at = 0; order && at < count; ++at) picked[at] = row[order[step + at]];
          round_group<Format>(chunks++, height, order ? picked : row + step, count);
        }
      }
    } else {
      pack_tile<Tiling<Format>::kLeftDepth>(target->values, height, weight.depth, 1,
                                            [&](int64_t row) { return inputs[row]; });
    }
  });
}

void Product::multiply(int64_t begin, int64_t end, const Worker& worker) const {
  const int64_t panels = weight.panels();
  with_weight_format(weight.format, [&]<class Format>(Format) {
    constexpr bool kDecodes = std::is_same_v<Format, Packed12> || std::is_same_v<Format, Float8>;
    if constexpr (kDecodes && !kHasPairDot) {
      const int64_t count = rows == 1 ? (end - begin) / 2 : 0;
      stream_two_panels<Format>(*this, begin, count, reinterpret_cast<float*>(worker.workspace));
      begin += 2 * count;
    }
    while (begin < end) {
      const int64_t panel = begin % panels;
      const int64_t count = std::min({end - begin, panels - panel, kPassPanels});
      multiply_pass<Format>(*this, begin / panels, panel, panel + count, worker);
      begin += count;
    }
  });
}

}  // namespace ritorno::RITORNO_ISA
