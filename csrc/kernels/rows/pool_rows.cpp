// output[row] = the mean, or the like, of the input's rows from spans[row][0] to spans[row][1].
// Reduction order: row by row.
#include <cmath>

#include "kernels/views.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

RITORNO_ENUM(Pooling, mean, mean_sqrt_len_tokens, weightedmean, max)

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Rows<const int32_t> spans;  // The third column is the position of the span's first row.
  Pooling mode;
  int64_t width;
  Rows<float> output;
  RITORNO_FIELDS(rows, input, spans, mode, width, output)
};

void pool_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int32_t* span = arguments.spans[row];
  const Pooling mode = arguments.mode;
  for (int64_t at = 0; at < arguments.width; at += kLanes) {
    const int64_t left = arguments.width - at;
    Floats pooled = broadcast(mode == Pooling::max ? -kInfinity : 0);
    float total = 0;
    for (int64_t token = span[0]; token < span[1]; ++token) {
      const Floats values = load_first(arguments.input[token] + at, left);
      const float weight = mode == Pooling::weightedmean ? float(token - span[0] + span[2] + 1) : 1;
      pooled = mode == Pooling::max ? maximum(pooled, values)
                                    : multiply_add(values, broadcast(weight), pooled);
      total += weight;
    }
    if (mode == Pooling::mean_sqrt_len_tokens) total = std::sqrt(total);
    store_first(arguments.output[row] + at, mode == Pooling::max ? pooled : pooled / total, left);
  }
}

}  // namespace

extern constinit const Kernel kPoolRows{
    "pool_rows", &kFieldType<Arguments>, {EachRow<Arguments, pool_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
