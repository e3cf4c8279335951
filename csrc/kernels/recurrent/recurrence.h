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
  RITORNO_FIELDS(sequences, moves, query_offsets, slots)

  int64_t tokens(int64_t sequence) const {
    return query_offsets[sequence + 1] - query_offsets[sequence];
  }

  float* state(int32_t slot, int64_t offset) const {
    return slot < 0 ? nullptr : slots[slot] + offset;
  }

  // A tile is one head of one sequence. Tiles cost the same only if every sequence has one token.
  Tiles head_tiles(int64_t heads) const {
    const int64_t count = sequences.count();
    return {count * heads, query_offsets[count] == count};
  }
};

// Takes one head's state through a sequence's step: the accepted drafts, the snapshot, the certain
// tokens, and the new drafts on a copy in the workspace. The head is `offset` floats into a slot.
//
// `Head::advance(tokens, row, end, from, to)` takes a state through at least one token.
template <class Head>
void run_head(const Recurrence& recurrence, int64_t sequence, int64_t offset, Head head,
              const Worker& worker) {
  const StateMove move = recurrence.moves[sequence];
  const int64_t floats = head.state_floats();
  float* const scratch = reinterpret_cast<float*>(worker.workspace);
  float* const state = move.target < 0 ? scratch : recurrence.state(move.target, offset);
  const float* current = recurrence.state(move.source, offset);
  if (!current) current = std::fill_n(state, floats, 0.0f) - floats;

  const auto fresh = head.step_tokens(recurrence.query_offsets[sequence]);
  const auto stashed = head.stashed_tokens(current + floats);
  const auto advance = [&](const auto& tokens, int64_t row, int64_t end, float* to) {
    if (row >= end) return;
    head.advance(tokens, row, end, current, to);
    current = to;
  };
  int64_t seen = -move.accepted;  // Counted from the step's first token.
  const auto commit_up_to = [&](int64_t end) {
    advance(stashed, seen + move.accepted, std::min<int64_t>(end, 0) + move.accepted, state);
    advance(fresh, std::max<int64_t>(seen, 0), end, state);
    seen = end;
  };
  if (float* snapshot = recurrence.state(move.snapshot, offset)) {
    commit_up_to(move.snapshot_tokens);
    std::copy_n(state, floats, snapshot);
  }
  commit_up_to(recurrence.tokens(sequence) - move.drafts);
  advance(fresh, seen, seen + move.drafts, scratch);
  for (int64_t draft = 0; draft < move.drafts; ++draft) {
    head.stash(fresh, seen + draft, state + floats, draft);
  }
}

}  // namespace ritorno::RITORNO_ISA
