// output[row] = input[indices[row]].
#include <cstring>

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  const int32_t* indices;
  Rows<float> output;
  int64_t width;
};

void copy_row(const Arguments& arguments, int64_t row, const Worker&) {
  std::memcpy(arguments.output[row], arguments.input[arguments.indices[row]],
              arguments.width * sizeof(float));
}

}  // namespace

extern const Kernel kGather{"gather", sizeof(Arguments), {EachRow<Arguments, copy_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
