// output[j] = the sum over i of weights[i][j] * input[i], where i and j count streams of one width.
// Reduction order: the input's streams in order.
#include "kernels/views.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Rows<const float> weights;
  int64_t inputs;
  int64_t stream_width;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, weights, inputs, stream_width, output, width)
};

void mix_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t size = arguments.stream_width, outputs = arguments.width / size;
  for (int64_t target = 0; target < outputs; ++target) {
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats sum{};
      for (int64_t source = 0; source < arguments.inputs; ++source) {
        sum = multiply_add(load_first(arguments.input[row] + source * size + at, size - at),
                           broadcast(arguments.weights[row][source * outputs + target]), sum);
      }
      store_first(arguments.output[row] + target * size + at, sum, size - at);
    }
  }
}

}  // namespace

extern constinit const Kernel kMixStreams{
    "mix_streams", &kFieldType<Arguments>, {EachRow<Arguments, mix_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
