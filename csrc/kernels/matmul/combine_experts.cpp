// output[row] = residual[row] + scale * the weighted sum of its experts' outputs, which lie side by
// side in input[row].
// Reduction order: that of the routing, best expert first.
#include "kernels/matmul/routing.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Routing routing;
  double scale;
  Rows<const float> residual;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, routing, scale, residual, output, width)
};

void combine_row(const Arguments& arguments, int64_t row, const Worker&) {
  for (int64_t at = 0; at < arguments.width; at += kLanes) {
    const int64_t left = arguments.width - at;
    Floats sum{};
    for (int64_t choice = 0; choice < arguments.routing.top_k; ++choice) {
      const Floats values = load_first(arguments.input[row] + choice * arguments.width + at, left);
      sum = multiply_add(broadcast(arguments.routing.weight(row, choice)), values, sum);
    }
    sum *= float(arguments.scale);
    if (arguments.residual.data) sum += load_first(arguments.residual[row] + at, left);
    store_first(arguments.output[row] + at, sum, left);
  }
}

}  // namespace

extern constinit const Kernel kCombineExperts{
    "combine_experts", &kFieldType<Arguments>, {EachRow<Arguments, combine_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
