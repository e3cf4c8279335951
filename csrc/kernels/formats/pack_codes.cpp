// Copies rows of a quantized file's codes and fields into a zeroed PackedMatrix of a coded format.
//
// A tile is some steps of all the rows, since two rows can share a byte of the matrix.
#include "kernels/formats/packed_matrix.h"

namespace ritorno::RITORNO_ISA {
namespace {

constexpr int64_t kTileSteps = 256;

struct Arguments {
  const void* codes;     // A byte each.
  const void* scalings;  // For each row, a float32 factor and then its groups' fields.
  const void* order;
  int64_t rows;
  int64_t first_column;
  PackedMatrix matrix;
  RITORNO_FIELDS(codes, scalings, order, rows, first_column, matrix)
};

// Some rows that lie in one vector of the matrix.
struct Lanes {
  int64_t first_row, count, panel;
  int v, first;
};

template <class Format>
void pack_scalings(const Arguments& arguments, Lanes lanes, int64_t begin, int64_t end) {
  const Layout<Format> layout(arguments.matrix);
  const int64_t row_fields = 2 + divide_up(arguments.matrix.depth, layout.group) * Format::kFields;
  const auto* rows =
      static_cast<const uint16_t*>(arguments.scalings) + lanes.first_row * row_fields;
  float* factors = layout.template side<float>(lanes.panel) + lanes.v * kLanes + lanes.first;
  for (int row = 0; begin == 0 && row < lanes.count; ++row) {
    factors[row] = load<float>(rows + row * row_fields);
  }
  for (int64_t group = divide_up(begin, layout.group); group * layout.group < end; ++group) {
    const Fields fields{layout.group_at(lanes.panel, group * layout.group / Format::kDepth),
                        lanes.v};
    for (int field = 0; field < Format::kFields; ++field) {
      auto* target = reinterpret_cast<uint16_t*>(fields.at(field)) + lanes.first;
      const uint16_t* source = rows + 2 + group * Format::kFields + field;
      for (int row = 0; row < lanes.count; ++row) target[row] = source[row * row_fields];
    }
  }
}

// Afterwards each vector is four steps of all the lanes, from the step `first` on.
[[gnu::noinline]] void read_square(const Arguments& arguments, Lanes lanes, int64_t first,
                                   Floats (&square)[kLanes]) {
  const int64_t depth = arguments.matrix.depth;
  const auto* codes =
      static_cast<const uint8_t*>(arguments.codes) + lanes.first_row * depth + first;
  std::fill_n(square, kLanes, Floats{});
  for (int row = 0; row < lanes.count; ++row, codes += depth) {
    if (first + 4 * kLanes <= depth) [[likely]] {
      square[lanes.first + row] = load(codes);
    } else {
      std::memcpy(&square[lanes.first + row], codes, depth - first);
    }
  }
  transpose(square);
}

template <class Format>
void pack_codes(const Arguments& arguments, Lanes lanes, int64_t begin, int64_t end) {
  const Layout<Format> layout(arguments.matrix);
  Floats square[kLanes];
  for (int64_t step = begin; step < end; step += 4) {
    if (step % (4 * kLanes) == 0) read_square(arguments, lanes, step, square);
    Format::write(layout.step(lanes.panel, step / Format::kDepth), layout.plane_bytes,
                  step % Format::kDepth / 2 + lanes.v, Words(square[step / 4 % kLanes]));
  }
}

Tiles open(const Arguments& arguments, int) {
  return {divide_up(arguments.matrix.depth, kTileSteps), true};
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  const PackedMatrix& matrix = arguments.matrix;
  with_weight_format(matrix.format, [&]<class Format>(Format) {
    if constexpr (IsCoded<Format>) {
      const Layout<Format> layout(matrix);
      if (begin == 0 && layout.order()) {
        std::memcpy(layout.order(), arguments.order, layout.order_bytes);
      }
      const int64_t first = begin * kTileSteps, last = std::min(end * kTileSteps, matrix.depth);
      for (int64_t row = 0; row < arguments.rows;) {
        const int64_t column = arguments.first_column + row, vector = matrix.vector_of(column);
        const int lane = matrix.lane_of(column);
        const int64_t count = std::min<int64_t>(
            {kLanes - lane, arguments.rows - row, matrix.columns - column % matrix.columns});
        const Lanes lanes{row, count, vector / 2, int(vector % 2), lane};
        pack_scalings<Format>(arguments, lanes, first, last);
        pack_codes<Format>(arguments, lanes, first, last);
        row += count;
      }
    }
  });
}

}  // namespace

extern constinit const Kernel kPackCodes{
    "pack_codes", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
