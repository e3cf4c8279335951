// Rotary positions. A row of angles is the cosines, then the sines.
#pragma once

#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {

// Dimension i turns with dimension i + size / 2. With no angles it is a copy. It may work in place.
inline void rotate(const float* head, const float* angles, int64_t size, float* output) {
  if (!angles) {
    std::memmove(output, head, size * sizeof(float));
    return;
  }
  const int64_t half = size / 2;
  for (int64_t at = 0; at < half; at += kLanes) {
    const int64_t left = half - at;
    const Floats cosine = load_first(angles + at, left),
                 sine = load_first(angles + half + at, left);
    const Floats low = load_first(head + at, left), high = load_first(head + half + at, left);
    store_first(output + at, low * cosine - high * sine, left);
    store_first(output + half + at, high * cosine + low * sine, left);
  }
}

}  // namespace ritorno::RITORNO_ISA
