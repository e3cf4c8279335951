// output[row] = (input[row] - its mean) / its standard deviation * weight + bias.
// Reduction order: lane by lane along the row, then across the lanes.
#include <cmath>

#include "kernels/views.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  const float* weight;
  const float* bias;
  Rows<float> output;
  int64_t width;
  double epsilon;
  RITORNO_FIELDS(rows, input, weight, bias, output, width, epsilon)
};

void normalize_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t width = arguments.width;
  const float* input = arguments.input[row];
  float* output = arguments.output[row];
  Floats sums{};
  for (int64_t at = 0; at < width; at += kLanes) sums += load_first(input + at, width - at);
  const float mean = sum_lanes(sums) / float(width);
  Floats squares{};
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats centered = load_first(input + at, width - at, mean) - mean;
    squares = multiply_add(centered, centered, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / float(width) + float(arguments.epsilon));
  const float *weight = arguments.weight, *bias = arguments.bias;
  for (int64_t at = 0; at < width; at += kLanes) {
    const int64_t left = width - at;
    const Floats normed = (load_first(input + at, left) - mean) * scale;
    store_first(output + at, normed * load_first(weight + at, left) + load_first(bias + at, left),
                left);
  }
}

}  // namespace

extern constinit const Kernel kLayerNorm{
    "layer_norm", &kFieldType<Arguments>, {EachRow<Arguments, normalize_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
