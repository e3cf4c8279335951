// Copies rows of a checkpoint's [outputs, depth] tensor into a zeroed, plain PackedMatrix.
#include "kernels/formats/packed_matrix.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  const void* source;
  FormatName source_format;
  int64_t rows;
  int64_t first_column;
  PackedMatrix matrix;
  RITORNO_FIELDS(source, source_format, rows, first_column, matrix)
};

template <class Source, class Format>
typename Format::Stored convert(typename Source::Stored value) {
  if constexpr (std::is_same_v<Source, Format>) {
    return value;
  } else {
    typename Format::Stored lanes[kLanes];
    Format::encode(lanes, broadcast(Source::widen(value)));
    return lanes[0];
  }
}

// Takes a vector's worth of rows together, so that each cell is written in one visit.
template <class Source, class Format>
void pack_rows(const Arguments& arguments, int64_t first_row, int64_t rows) {
  using Stored = typename Format::Stored;
  const PackedMatrix& matrix = arguments.matrix;
  const Layout<Plain<Format>> layout(matrix);
  const int64_t depth = matrix.depth, plane = layout.plane_bytes / sizeof(Stored);
  const auto* source =
      static_cast<const typename Source::Stored*>(arguments.source) + first_row * depth;
  constexpr int kSecondHalf = Format::place(1, 0);

  Stored* columns[kLanes];
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t column = arguments.first_column + first_row + row;
    const int64_t vector = matrix.vector_of(column);
    columns[row] = reinterpret_cast<Stored*>(layout.step(vector / 2, 0)) + vector % 2 * kCell +
                   Format::place(0, matrix.lane_of(column));
  }
  for (int64_t step = 0; step < depth; step += 2) {
    const int64_t cell = step % kChunk / 2 * plane + step / kChunk * kPanelStep;
    const bool whole_pair = step + 1 < depth;
    for (int64_t row = 0; row < rows; ++row) {
      const auto* pair = source + row * depth + step;
      const Stored first = convert<Source, Format>(pair[0]);
      const Stored second = whole_pair ? convert<Source, Format>(pair[1]) : Stored{};
      Stored* target = columns[row] + cell;
      target[0] = first;
      target[kSecondHalf] = second;
    }
  }
}

Tiles open(const Arguments& arguments, int) { return {divide_up(arguments.rows, kLanes), true}; }

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  with_format(arguments.source_format, [&]<class Source>(Source) {
    with_format(arguments.matrix.format, [&]<class Format>(Format) {
      for (int64_t row = begin * kLanes; row < end * kLanes; row += kLanes) {
        pack_rows<Source, Format>(arguments, row, std::min<int64_t>(kLanes, arguments.rows - row));
      }
    });
  });
}

}  // namespace

extern constinit const Kernel kPack{"pack", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
