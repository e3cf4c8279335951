// output = input, held between two bounds.
#include "kernels/rows/activations.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  const float* bounds;  // The lower, then the upper.
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, bounds, output, width)
};

void clamp_row(const Arguments& arguments, int64_t row, const Worker&) {
  const float low = arguments.bounds[0], high = arguments.bounds[1];
  for (int64_t at = 0; at < arguments.width; at += kLanes) {
    const int64_t left = arguments.width - at;
    const Floats values = load_first(arguments.input[row] + at, left);
    store_first(arguments.output[row] + at, clamp(values, low, high), left);
  }
}

}  // namespace

extern constinit const Kernel kClamp{
    "clamp", &kFieldType<Arguments>, {EachRow<Arguments, clamp_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
