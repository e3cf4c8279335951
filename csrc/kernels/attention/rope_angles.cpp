// output[row] = the cosines, then the sines, of positions[row] x frequencies, which have a column
// and a row for each axis.
// Computed once a step for all layers, so no table grows with the longest context.
#include <cmath>

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  const int32_t* positions;
  int64_t axes;
  const float* frequencies;
  int64_t frequency_count;
  double scale;
  Rows<float> output;
  RITORNO_FIELDS(rows, positions, axes, frequencies, frequency_count, scale, output)
};

void fill_row(const Arguments& arguments, int64_t row, const Worker&) {
  float* cosines = arguments.output[row];
  float* sines = cosines + arguments.frequency_count;
  for (int64_t index = 0; index < arguments.frequency_count; ++index) {
    // Rounded to float32, as it was when the models were trained.
    float angle = 0;
    for (int64_t axis = 0; axis < arguments.axes; ++axis) {
      angle += float(arguments.positions[row * arguments.axes + axis]) *
               arguments.frequencies[axis * arguments.frequency_count + index];
    }
    cosines[index] = std::cos(angle) * float(arguments.scale);
    sines[index] = std::sin(angle) * float(arguments.scale);
  }
}

}  // namespace

extern constinit const Kernel kRopeAngles{
    "rope_angles", &kFieldType<Arguments>, {EachRow<Arguments, fill_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
