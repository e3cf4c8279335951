// output[row] = scale * the column of a PackedMatrix that tokens[row] names, so tied weights exist
// once.
#include "kernels/packed_matrix.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  const int32_t* tokens;
  PackedMatrix table;
  double scale;
  const int32_t* override_rows;  // Where one is not negative, the row is that of `overrides`.
  Rows<const float> overrides;
  Rows<float> output;
};

void embed_row(const Arguments& arguments, int64_t row, const Worker&) {
  const PackedMatrix& table = arguments.table;
  if (arguments.override_rows && arguments.override_rows[row] >= 0) {
    std::copy_n(arguments.overrides[arguments.override_rows[row]], table.depth,
                arguments.output[row]);
    return;
  }
  const int64_t token = arguments.tokens[row], plane = table.plane_elements();
  const int lane = table.column_lane(token);
  with_format(table.format, [&]<class Format>(Format) {
    const auto* cells =
        static_cast<const typename Format::Stored*>(table.data) + table.column_cell(token);
    for (int64_t step = 0; step < table.depth; ++step) {
      const auto* cell = cells + step % kChunk / 2 * plane + step / kChunk * kPanelStep;
      arguments.output[row][step] =
          Format::widen(cell[Format::place(step % 2, lane)]) * float(arguments.scale);
    }
  });
}

}  // namespace

extern const Kernel kEmbed{"embed", sizeof(Arguments), {EachRow<Arguments, embed_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
