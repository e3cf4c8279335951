// Reduction order: lane by lane along the row, then across the lanes.
#pragma once

#include <cmath>

#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {

inline void rms_normalize(const float* input, const float* weight, float* output, int64_t width,
                          float epsilon) {
  Floats squares{};
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats values = load_first(input + at, width - at);
    squares = multiply_add(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / float(width) + epsilon);
  for (int64_t at = 0; at < width; at += kLanes) {
    const int64_t left = width - at;
    store_first(output + at, load_first(input + at, left) * scale * load_first(weight + at, left),
                left);
  }
}

}  // namespace ritorno::RITORNO_ISA
