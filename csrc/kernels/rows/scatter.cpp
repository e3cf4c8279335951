// output[indices[row]] = input[row]. A negative index is not written.
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  const int32_t* indices;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, indices, output, width)
};

void copy_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int32_t index = arguments.indices[row];
  if (index >= 0) std::copy_n(arguments.input[row], arguments.width, arguments.output[index]);
}

}  // namespace

extern constinit const Kernel kScatter{
    "scatter", &kFieldType<Arguments>, {EachRow<Arguments, copy_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
