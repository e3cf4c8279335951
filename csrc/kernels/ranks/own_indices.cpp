// output = input - first where that is below `count`, and `otherwise` elsewhere. An index outside
// [0, total) counts as the nearest inside.
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const int32_t> input;
  Rows<int32_t> output;
  int64_t width;
  int64_t first;
  int64_t count;
  int64_t total;
  int64_t otherwise;
  RITORNO_FIELDS(rows, input, output, width, first, count, total, otherwise)
};

void own_row(const Arguments& arguments, int64_t row, const Worker&) {
  for (int64_t column = 0; column < arguments.width; ++column) {
    const int64_t index =
        std::clamp<int64_t>(arguments.input[row][column], 0, arguments.total - 1) - arguments.first;
    arguments.output[row][column] =
        index >= 0 && index < arguments.count ? index : arguments.otherwise;
  }
}

}  // namespace

extern constinit const Kernel kOwnIndices{
    "own_indices", &kFieldType<Arguments>, {EachRow<Arguments, own_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
