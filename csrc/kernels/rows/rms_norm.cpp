// output[row] = input[row] / its root mean square * weight, for each group of columns on its own.
// With a gate, the input is first multiplied by silu(gate).
#include "kernels/rows/rms_norm.h"

#include "kernels/rows/activations.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Rows<const float> gate;
  const float* weight;
  int64_t weight_width;  // That of a row, or of one group if all share their weights.
  Rows<float> output;
  int64_t width;
  int64_t group_width;
  double epsilon;
  RITORNO_FIELDS(rows, input, gate, weight, weight_width, output, width, group_width, epsilon)
};

void normalize_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t width = arguments.width;
  const float* input = arguments.input[row];
  float* output = arguments.output[row];
  if (arguments.gate.data) {
    const float* gate = arguments.gate[row];
    for (int64_t at = 0; at < width; at += kLanes) {
      const int64_t left = width - at;
      store_first(output + at, load_first(input + at, left) * silu(load_first(gate + at, left)),
                  left);
    }
    input = output;
  }
  for (int64_t at = 0; at < width; at += arguments.group_width) {
    rms_normalize(input + at, arguments.weight + at % arguments.weight_width, output + at,
                  arguments.group_width, float(arguments.epsilon));
  }
}

}  // namespace

extern constinit const Kernel kRmsNorm{
    "rms_norm", &kFieldType<Arguments>, {EachRow<Arguments, normalize_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
