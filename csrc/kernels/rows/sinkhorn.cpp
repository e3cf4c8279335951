// Takes a softmax along each line of a small square, and then divides its columns and its lines by
// their sums in turn. Reduction order: along each, in order.
#include "kernels/views.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  int64_t side;
  int64_t rounds;
  double epsilon;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, side, rounds, epsilon, output, width)
};

void balance_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t side = arguments.side;
  const float *logits = arguments.input[row], epsilon = float(arguments.epsilon);
  float* square = arguments.output[row];
  const auto divide_by_sums = [&](int64_t between, int64_t along, float added) {
    for (float* first = square; first < square + side * between; first += between) {
      float sum = 0;
      for (int64_t at = 0; at < side; ++at) sum += first[at * along];
      for (int64_t at = 0; at < side; ++at) first[at * along] /= sum + added;
    }
  };
  for (int64_t first = 0; first < arguments.width; first += side) {
    const float peak = *std::max_element(logits + first, logits + first + side);
    for (int64_t at = first; at < first + side; at += kLanes) {
      const int64_t left = first + side - at;
      store_first(square + at, exp(load_first(logits + at, left) - peak), left);
    }
  }
  divide_by_sums(side, 1, 0);
  for (int64_t at = 0; at < arguments.width; ++at) square[at] += epsilon;
  for (int64_t round = 0; round < arguments.rounds; ++round) {
    if (round) divide_by_sums(side, 1, epsilon);
    divide_by_sums(1, side, epsilon);
  }
}

}  // namespace

extern constinit const Kernel kSinkhorn{
    "sinkhorn", &kFieldType<Arguments>, {EachRow<Arguments, balance_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
