// output[row] = 1 + growth * ln(1 + the whole periods in positions[row] + offset).
#include <cmath>

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  const int32_t* positions;
  int64_t period;
  int64_t offset;
  double growth;
  float* output;
  RITORNO_FIELDS(rows, positions, period, offset, growth, output)
};

void scale_row(const Arguments& arguments, int64_t row, const Worker&) {
  const double periods = (arguments.positions[row] + arguments.offset) / arguments.period;
  arguments.output[row] = float(1 + arguments.growth * std::log1p(periods));
}

}  // namespace

extern constinit const Kernel kPositionScales{
    "position_scales", &kFieldType<Arguments>, {EachRow<Arguments, scale_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
