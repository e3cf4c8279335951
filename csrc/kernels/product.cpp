#include "kernels/product.h"

#include "kernels/activations.h"

namespace ritorno::RITORNO_ISA {
namespace {

constexpr int kTileHeight = Product::kTileHeight;
// A block of 60 rows, cut to a depth of 1,280, is 300 KB. It stays in the second-level cache while
// kPassPanels panels pass over it.
constexpr int64_t kBlockTiles = 60 / kTileHeight;
constexpr int64_t kBlockChunks = 1280 / kChunk;
constexpr int64_t kPassPanels = 8;
constexpr int64_t kStreamAheadBytes = 1024;
static_assert(kPassPanels * kBlockTiles * kTileHeight * kPanelColumns * sizeof(float) <=
              kWorkspaceBytes);

// While it multiplies, it prefetches every plane from `ahead` on, `ahead_step` bytes a chunk.
template <class Format, int Height>
[[gnu::noinline]] void multiply_panel(const typename Format::Operand* left,
                                      const typename Format::Stored* cells, int64_t plane,
                                      int64_t chunks, const char* ahead, int64_t ahead_step,
                                      float* sums, bool resume) {
  constexpr int64_t kSize = sizeof(typename Format::Stored);
  // A tall tile is short of load slots, and mostly shares the fetching with other tiles.
  constexpr int64_t kFetchBytes = kPanelStep * kSize / (Height > kTileHeight / 2 ? 2 : 1);
  multiply_tile<Format, Height, 2>(
      left, chunks,
      [=](int64_t chunk, int pair, int v) {
        return cells + pair * plane + chunk * kPanelStep + v * kCell;
      },
      [=](int64_t chunk, int pair) {
        for (int line = 0; line < kFetchBytes; line += 64) {
          prefetch(ahead + pair * plane * kSize + chunk * ahead_step + line);
        }
      },
      {sums, kPanelColumns}, resume);
}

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
  const int64_t vectors = weight.outputs_per_panel() / kLanes;
  with_activation(epilogue.activation, [&](auto activate) {
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t column = (panel * vectors + v) * kLanes, left = weight.columns - column;
      if (left <= 0) return;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t target = output_row(product, first_row + row);
        const auto biased = [&](int64_t vector, int64_t bias_column) {
          const Floats sum = load(sums + row * kPanelColumns + vector * kLanes);
          if (!epilogue.bias.data) return sum;
          return sum + load_first(epilogue.bias[target] + bias_column, left);
        };
        Floats value = activate(biased(v, column)) * scale;
        if (weight.gated) value *= biased(1, weight.columns + column);
        if (epilogue.residual.data) value += load_first(epilogue.residual[target] + column, left);
        store_first(epilogue.output[target] + column, value, left);
      }
    }
  });
}

// The row tiles of a product, shared out evenly among as few blocks as will hold them.
EvenSplit blocks_of(const Product& product) {
  return EvenSplit(product.row_tiles().count, kBlockTiles);
}

// Multiplies one block of rows by the panels [first_panel, end_panel).
template <class Format>
void multiply_pass(const Product& product, int64_t block, int64_t first_panel, int64_t end_panel,
                   float* workspace) {
  using Stored = typename Format::Stored;
  const PackedMatrix& weight = product.weight;
  const EvenSplit tiles = product.row_tiles(), blocks = blocks_of(product);
  const int64_t first_tile = blocks.first(block), tile_count = blocks.size_of(block);
  const int64_t plane = weight.plane_elements();
  // A single tile of rows uses each weight once, so it just streams whole panels.
  const bool streaming = tile_count == 1;
  const EvenSplit cuts(weight.chunks(), streaming ? weight.chunks() : kBlockChunks);
  const auto cells_at = [&](int64_t panel, int64_t cut) {
    return static_cast<const Stored*>(weight.data) + panel * weight.panel_elements() +
           cuts.first(cut) * kPanelStep;
  };

  for (int64_t cut = 0; cut < cuts.count; ++cut) {
    const bool last_cut = cut + 1 == cuts.count;
    const int64_t chunks = cuts.size_of(cut);
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      const Stored* cells = cells_at(panel, cut);
      // Each tile of rows fetches its share of the weights that come next.
      const Stored* next = panel + 1 < end_panel ? cells_at(panel + 1, cut)
                           : last_cut            ? cells_at(end_panel, 0)
                                                 : cells_at(first_panel, cut + 1);
      const char* ahead = streaming ? reinterpret_cast<const char*>(cells) + kStreamAheadBytes
                                    : reinterpret_cast<const char*>(next);
      const int64_t ahead_step = divide_up(kPanelStep * sizeof(Stored), tile_count);
      float* sums = workspace + (cuts.count > 1 ? panel - first_panel : 0) * tile_count *
                                    kTileHeight * kPanelColumns;

      for (int64_t tile = first_tile; tile < first_tile + tile_count; ++tile) {
        const int64_t first_row = tiles.first(tile), height = tiles.size_of(tile);
        const auto* left = product.left_tile<Format>(first_row) + cuts.first(cut) * height * kChunk;
        if (last_cut) prefetch_outputs(product, panel, first_row, height);
        with_height<kTileHeight>(height, [&](auto fixed_height) {
          multiply_panel<Format, fixed_height>(left, cells, plane, chunks, ahead, ahead_step, sums,
                                               cut > 0);
        });
        if (last_cut) finish_panel(product, panel, first_row, height, sums);
        ahead += chunks * ahead_step;
        sums += kTileHeight * kPanelColumns;
      }
    }
  }
}

}  // namespace

int64_t Product::tile_count() const { return blocks_of(*this).count * weight.panels(); }

void Product::multiply(int64_t begin, int64_t end, const Worker& worker) const {
  const int64_t panels = weight.panels();
  with_format(weight.format, [&]<class Format>(Format) {
    while (begin < end) {
      const int64_t panel = begin % panels;
      const int64_t count = std::min({end - begin, panels - panel, kPassPanels});
      multiply_pass<Format>(*this, begin / panels, panel, panel + count,
                            reinterpret_cast<float*>(worker.workspace));
      begin += count;
    }
  });
}

}  // namespace ritorno::RITORNO_ISA
