// output[row] = the rows of a table that indices[row] names, side by side. The table is in parts,
// which may be mapped from files and so need not be aligned.
#include "kernels/formats/formats.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const int32_t> indices;
  int64_t indices_per_row;
  const void* parts;  // Their addresses.
  int64_t part_rows;
  int64_t table_rows;
  int64_t columns;
  FormatName format;
  Rows<float> output;
  RITORNO_FIELDS(rows, indices, indices_per_row, parts, part_rows, table_rows, columns, format,
                 output)
};

void copy_rows(const Arguments& arguments, int64_t row, const Worker&) {
  with_format(arguments.format, [&]<class Format>(Format) {
    using Stored = typename Format::Stored;
    float* output = arguments.output[row];
    for (int64_t own = 0; own < arguments.indices_per_row; ++own) {
      const int64_t index =
          std::min<int64_t>(arguments.indices[row][own], arguments.table_rows - 1);
      const std::byte* values =
          static_cast<const std::byte* const*>(arguments.parts)[index / arguments.part_rows] +
          index % arguments.part_rows * arguments.columns * sizeof(Stored);
      for (int64_t at = 0; at < arguments.columns; ++at) {
        *output++ = Format::widen(load<Stored>(values + at * sizeof(Stored)));
      }
    }
  });
}

}  // namespace

extern constinit const Kernel kTableRows{
    "table_rows", &kFieldType<Arguments>, {EachRow<Arguments, copy_rows>::stage}};

}  // namespace ritorno::RITORNO_ISA
