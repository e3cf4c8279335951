// output = (up + offset) * gate * sigmoid(alpha * gate), where each group of the input is [gate,
// up]. The gate is first held under its limit, and up within its own on both sides.
#include "kernels/rows/activations.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  double gate_limit;
  double up_limit;
  double alpha;
  double offset;
  int64_t groups;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, gate_limit, up_limit, alpha, offset, groups, output, width)
};

void gate_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t half = arguments.width / arguments.groups;
  const float limit = float(arguments.up_limit), alpha = float(arguments.alpha);
  const float gate_limit = float(arguments.gate_limit), offset = float(arguments.offset);
  for (int64_t group = 0; group < arguments.groups; ++group) {
    const float* gates = arguments.input[row] + 2 * group * half;
    for (int64_t at = 0; at < half; at += kLanes) {
      const int64_t left = half - at;
      const Floats gate = clamp(load_first(gates + at, left), -kInfinity, gate_limit);
      const Floats up = clamp(load_first(gates + half + at, left), -limit, limit);
      store_first(arguments.output[row] + group * half + at,
                  (up + offset) * gate * sigmoid(alpha * gate), left);
    }
  }
}

}  // namespace

extern constinit const Kernel kClampedGlu{
    "clamped_glu", &kFieldType<Arguments>, {EachRow<Arguments, gate_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
