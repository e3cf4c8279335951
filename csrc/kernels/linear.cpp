// output = input x weight + bias, then silu(gate) * up if the weight is gated, then + residual.
//
// Layout: stage one copies the input to scratch as left-hand side tiles. In stage two a tile is one
// panel of the weight times one block of rows.
// Reduction order: that of multiply_tile, for one row as for a thousand.
#include "kernels/multiply.h"
#include "kernels/packed_matrix.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  PackedMatrix weight;
  const float* bias;
  Rows<const float> residual;
  Rows<float> output;
  void* scratch;
};

constexpr int kTileHeight = kAccumulators / 2;
// A block of 60 rows, cut to a depth of 1,280, is 300 KB. It stays in the second-level cache while
// kPassPanels panels pass over it.
constexpr int64_t kBlockTiles = 60 / kTileHeight;
constexpr int64_t kBlockChunks = 1280 / kChunk;
constexpr int64_t kPassPanels = 8;
constexpr int64_t kStreamAheadBytes = 1024;
static_assert(kPassPanels * kBlockTiles * kTileHeight * kPanelColumns * sizeof(float) <=
              kWorkspaceBytes);

int64_t scratch_bytes(const Arguments& arguments, int) {
  return with_format(arguments.weight.format, [&]<class Format>(Format) -> int64_t {
    return arguments.rows.capacity * arguments.weight.chunks() * kChunk *
           sizeof(typename Format::Operand);
  });
}

template <class Format>
auto* left_tile(const Arguments& arguments, int64_t first_row) {
  return static_cast<typename Format::Operand*>(arguments.scratch) +
         first_row * arguments.weight.chunks() * kChunk;
}

Tiles open_packing(const Arguments& arguments, int) {
  return {EvenSplit(arguments.rows.count(), kTileHeight).count, true};
}

void pack_input(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  const EvenSplit tiles(arguments.rows.count(), kTileHeight);
  const Rows<const float> input = arguments.input;
  with_format(arguments.weight.format, [&]<class Format>(Format) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t first = tiles.first(tile), height = tiles.size_of(tile);
      pack_tile(left_tile<Format>(arguments, first), height, arguments.weight.depth, 1,
                [&](int64_t row) { return input[first + row]; });
    }
  });
}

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

// A panel's outputs are a line or two in each of many rows, which no hardware prefetcher foresees.
void prefetch_outputs(const Arguments& arguments, int64_t panel, int64_t first_row, int64_t rows) {
  const int64_t width = arguments.weight.outputs_per_panel();
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    for (int64_t column = panel * width; column < (panel + 1) * width;
         column += 64 / sizeof(float)) {
      prefetch(arguments.output[row] + column);
      if (arguments.residual.data) prefetch(arguments.residual[row] + column);
    }
  }
}

void finish_panel(const Arguments& arguments, int64_t panel, int64_t first_row, int64_t rows,
                  const float* sums) {
  const PackedMatrix& weight = arguments.weight;
  const int64_t vectors = weight.outputs_per_panel() / kLanes;
  for (int64_t v = 0; v < vectors; ++v) {
    const int64_t column = (panel * vectors + v) * kLanes, left = weight.columns - column;
    if (left <= 0) return;
    Floats bias{}, up_bias{};
    if (arguments.bias) {
      bias = load_first(arguments.bias + column, left);
      if (weight.gated) up_bias = load_first(arguments.bias + weight.columns + column, left);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const float* row_sums = sums + row * kPanelColumns;
      Floats value = load(row_sums + v * kLanes) + bias;
      if (weight.gated) value = value / (1.0f + exp(-value)) * (load(row_sums + kLanes) + up_bias);
      if (arguments.residual.data) {
        value += load_first(arguments.residual[first_row + row] + column, left);
      }
      store_first(arguments.output[first_row + row] + column, value, left);
    }
  }
}

// The row tiles of a launch, shared out evenly among as few blocks as will hold them.
EvenSplit blocks_of(const EvenSplit& tiles) { return EvenSplit(tiles.count, kBlockTiles); }

// Multiplies one block of rows by the panels [first_panel, end_panel).
template <class Format>
void multiply_pass(const Arguments& arguments, const EvenSplit& tiles, int64_t block,
                   int64_t first_panel, int64_t end_panel, float* workspace) {
  using Stored = typename Format::Stored;
  const PackedMatrix& weight = arguments.weight;
  const EvenSplit blocks = blocks_of(tiles);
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
        const auto* left =
            left_tile<Format>(arguments, first_row) + cuts.first(cut) * height * kChunk;
        if (last_cut) prefetch_outputs(arguments, panel, first_row, height);
        with_height<kTileHeight>(height, [&](auto fixed_height) {
          multiply_panel<Format, fixed_height>(left, cells, plane, chunks, ahead, ahead_step, sums,
                                               cut > 0);
        });
        if (last_cut) finish_panel(arguments, panel, first_row, height, sums);
        ahead += chunks * ahead_step;
        sums += kTileHeight * kPanelColumns;
      }
    }
  }
}

Tiles open_product(const Arguments& arguments, int) {
  const EvenSplit tiles(arguments.rows.count(), kTileHeight);
  return {blocks_of(tiles).count * arguments.weight.panels(), true};
}

void multiply(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  const EvenSplit tiles(arguments.rows.count(), kTileHeight);
  const int64_t panels = arguments.weight.panels();
  with_format(arguments.weight.format, [&]<class Format>(Format) {
    while (begin < end) {
      const int64_t panel = begin % panels;
      const int64_t count = std::min({end - begin, panels - panel, kPassPanels});
      multiply_pass<Format>(arguments, tiles, begin / panels, panel, panel + count,
                            reinterpret_cast<float*>(worker.workspace));
      begin += count;
    }
  });
}

}  // namespace

extern const Kernel kLinear{
    "linear",
    sizeof(Arguments),
    {kStage<Arguments, open_packing, pack_input>, kStage<Arguments, open_product, multiply>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
