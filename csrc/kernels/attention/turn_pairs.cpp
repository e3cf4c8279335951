// Rotates the neighbours at the end of each head, where they are.
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Rows<const float> angles;  // The cosines, and then the sines.
  int64_t pairs;
  int64_t head_size;
  int64_t turns_back;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, angles, pairs, head_size, turns_back, output, width)
};

void turn_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t pairs = arguments.pairs;
  const float *cosines = arguments.angles[row], sign = arguments.turns_back ? -1 : 1;
  std::copy_n(arguments.input[row], arguments.width, arguments.output[row]);
  for (int64_t end = arguments.head_size; end <= arguments.width; end += arguments.head_size) {
    float* own = arguments.output[row] + end - 2 * pairs;
    for (int64_t pair = 0; pair < pairs; ++pair, own += 2) {
      const float even = own[0], odd = own[1], sine = cosines[pairs + pair] * sign;
      own[0] = even * cosines[pair] - odd * sine;
      own[1] = odd * cosines[pair] + even * sine;
    }
  }
}

}  // namespace

extern constinit const Kernel kTurnPairs{
    "turn_pairs", &kFieldType<Arguments>, {EachRow<Arguments, turn_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
