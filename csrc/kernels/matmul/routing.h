// Which experts each token takes. A row is their numbers, best first, and then their weights.
#pragma once

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {

struct Routing {
  int32_t*
      words;  // If it is null, a row's choices are all the experts in order, with weights of 1.
  int64_t top_k;
  RITORNO_FIELDS(words, top_k)

  int32_t* experts(int64_t row) const { return words + row * 2 * top_k; }
  int32_t expert(int64_t row, int64_t choice) const {
    return words ? experts(row)[choice] : choice;
  }
  float weight(int64_t row, int64_t choice) const { return words ? weights(row)[choice] : 1; }
  float* weights(int64_t row) const { return reinterpret_cast<float*>(experts(row) + top_k); }
};

}  // namespace ritorno::RITORNO_ISA
