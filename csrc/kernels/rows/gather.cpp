// output[row] = input[indices[row]], or otherwise[row] where the index is negative.
#include <cstring>

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  const int32_t* indices;
  Rows<const float> otherwise;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, indices, otherwise, output, width)
};

void copy_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int32_t index = arguments.indices[row];
  std::memcpy(arguments.output[row], index < 0 ? arguments.otherwise[row] : arguments.input[index],
              arguments.width * sizeof(float));
}

}  // namespace

extern constinit const Kernel kGather{
    "gather", &kFieldType<Arguments>, {EachRow<Arguments, copy_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
