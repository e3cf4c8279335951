// output[row][group] = the dot product of that group's columns of two inputs.
#include "kernels/rows/dot.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Rows<const float> other;
  int64_t group_width;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, other, group_width, output, width)
};

void dot_row(const Arguments& arguments, int64_t row, const Worker&) {
  for (int64_t group = 0; group < arguments.width; ++group) {
    const int64_t first = group * arguments.group_width;
    arguments.output[row][group] = dots<1>(arguments.input[row] + first,
                                           arguments.other[row] + first, arguments.group_width)[0];
  }
}

}  // namespace

extern constinit const Kernel kGroupDots{
    "group_dots", &kFieldType<Arguments>, {EachRow<Arguments, dot_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
