// How a step's sequences use the slots of a recurrent layer's state.
#pragma once

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {

// The StateMove of core/step.py. A negative slot is none.
//
// A draft may be rejected, so it must not change the state. Its inputs are stashed in the slot
// instead, and the next step first takes the state through those that were accepted.
struct StateMove {
  int32_t source;  // Without one, the sequence starts from zeros.
  int32_t target;
  int32_t snapshot;
  int32_t snapshot_tokens;  // How many of the step's tokens the snapshot has seen; over -accepted.
  int32_t accepted;
  int32_t drafts;  // The step's last tokens.
};

struct Recurrence {
  LiveRows sequences;
  const StateMove* moves;
  const int32_t* query_offsets;
  Rows<float> slots;

  int64_t tokens(int64_t sequence) const {
    return query_offsets[sequence + 1] - query_offsets[sequence];
  }

  float* state(int32_t slot, int64_t offset) const {
    return slot < 0 ? nullptr : slots[slot] + offset;
  }
};

}  // namespace ritorno::RITORNO_ISA
