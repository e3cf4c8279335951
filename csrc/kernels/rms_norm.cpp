// output[row] = input[row] / its root mean square * weight.
#include "kernels/rms_norm.h"

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  const float* weight;
  Rows<float> output;
  int64_t width;
  double epsilon;
};

void normalize_row(const Arguments& arguments, int64_t row, const Worker&) {
  rms_normalize(arguments.input[row], arguments.weight, arguments.output[row], arguments.width,
                float(arguments.epsilon));
}

}  // namespace

extern const Kernel kRmsNorm{
    "rms_norm", sizeof(Arguments), {EachRow<Arguments, normalize_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
