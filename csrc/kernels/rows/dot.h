// Reduction order: lane by lane along the vectors, then across the lanes.
#pragma once

#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {

// The dot products of `Count` vectors, which lie side by side, with one other.
template <int Count>
inline std::array<float, Count> dots(const float* vectors, const float* other, int64_t size) {
  Floats sums[Count] = {};
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats values = load_first(other + at, size - at);
    for (int one = 0; one < Count; ++one) {
      sums[one] = multiply_add(load_first(vectors + one * size + at, size - at), values, sums[one]);
    }
  }
  std::array<float, Count> results;
  for (int one = 0; one < Count; ++one) results[one] = sum_lanes(sums[one]);
  return results;
}

}  // namespace ritorno::RITORNO_ISA
