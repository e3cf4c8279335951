// output[row][places[expert][column]] = input[row][choice][column], and minus infinity elsewhere.
#include <algorithm>
#include <limits>

#include "kernels/matmul/routing.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Routing routing;
  Rows<const int32_t> places;
  int64_t group_width;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, input, routing, places, group_width, output, width)
};

void spread_row(const Arguments& arguments, int64_t row, const Worker&) {
  float* output = arguments.output[row];
  const float* input = arguments.input[row];
  std::fill_n(output, arguments.width, -std::numeric_limits<float>::infinity());
  for (int64_t choice = 0; choice < arguments.routing.top_k; ++choice) {
    const int32_t* places = arguments.places[arguments.routing.expert(row, choice)];
    for (int64_t at = 0; at < arguments.group_width; ++at) output[places[at]] = *input++;
  }
}

}  // namespace

extern constinit const Kernel kSpread{
    "spread", &kFieldType<Arguments>, {EachRow<Arguments, spread_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
