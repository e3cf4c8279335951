// output[row] = input[row] * scales + offsets, from bytes to floats: how pixels are normalised.
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const unsigned char> input;
  const float* scales;
  const float* offsets;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, scales, offsets, output, width)
};

void scale_row(const Arguments& arguments, int64_t row, const Worker&) {
  const unsigned char* input = arguments.input[row];
  const float *scales = arguments.scales, *offsets = arguments.offsets;
  float* __restrict output = arguments.output[row];
  for (int64_t at = 0, width = arguments.width; at < width; ++at) {
    output[at] = float(input[at]) * scales[at] + offsets[at];
  }
}

}  // namespace

extern constinit const Kernel kScaleBytes{
    "scale_bytes", &kFieldType<Arguments>, {EachRow<Arguments, scale_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
