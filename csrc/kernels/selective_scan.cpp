// Mamba-2's recurrence. For each token and head, with dt = clamp(softplus(step + its bias)):
//   state = state * e^(-dt * e^log_rate) + B * (dt * x)      output = C . state + skip * x
//
// Layout: an input row is x for every head, then B and then C for every group. A state is
// [head][state dimension][head size, padded to a chunk], so channels lie across the lanes and no
// sum crosses them. A tile is one head of one sequence, whose state stays in cache for the whole
// step. Reduction order: token by token, and along the state dimension. Several tokens share one
// load of the state, but each takes the same steps as it would alone, so chunking changes no bit.
#include "kernels/activations.h"
#include "kernels/multiply.h"
#include "kernels/recurrence.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  Recurrence recurrence;
  Rows<const float> input;
  Rows<const float> steps;
  const float* step_bias;
  const float* log_rates;
  const float* skips;
  double min_step;
  double max_step;
  int64_t heads;
  int64_t head_size;
  int64_t groups;
  int64_t state_size;
  int64_t head_floats;
  Rows<float> output;

  int64_t padded_size() const { return round_up(head_size, kChunk); }
  int64_t state_floats() const { return state_size * padded_size(); }
  int64_t stash_stride() const { return round_up(head_size + state_size + 1, kChunk); }
};

// Each token in flight takes three registers.
constexpr int kMostTokens = std::min(kAccumulators / 3, kLanes);
constexpr int kChunkVectors = kChunk / kLanes;

// One head's part of some rows.
struct Tokens {
  Rows<const float> x, b, steps;
  int64_t b_to_c;
  Rows<float> output;  // Null if only the state is wanted.
};

class HeadScan {
 public:
  HeadScan(const Arguments& arguments, int64_t head, const float* state)
      : arguments_(arguments),
        head_(head),
        rate_(-exp(broadcast(arguments.log_rates[head]))),
        state_(state) {}

  // Takes the state through the rows [row, end), and leaves it at `to` if there are any.
  void advance(const Tokens& tokens, int64_t row, int64_t end, float* to) {
    for (; row < end; row += kMostTokens, state_ = to) {
      const int64_t count = std::min<int64_t>(kMostTokens, end - row);
      discretize(tokens, row, count);
      for (int64_t later = row + count; later < std::min(end, row + 2 * count); ++later) {
        prefetch_row(tokens, later);
      }
      with_height<kMostTokens>(count, [&](auto height) {
        // A lone token is bound by memory, so it takes whole lines of the state.
        constexpr int kVectors = height == 1 ? kChunkVectors : 1;
        for (int64_t at = 0; at < arguments_.head_size; at += kVectors * kLanes) {
          update<height, kVectors>(tokens, row, at, state_ + at, to + at);
        }
      });
    }
  }

 private:
  void discretize(const Tokens& tokens, int64_t row, int64_t count) {
    static_assert(kMostTokens <= kLanes);
    Floats raw{};
    for (int token = 0; token < count; ++token) raw[token] = *tokens.steps[row + token];
    steps_ =
        maximum(broadcast(float(arguments_.min_step)), softplus(raw + arguments_.step_bias[head_]));
    const Floats limit = broadcast(float(arguments_.max_step));
    steps_ = steps_ > limit ? limit : steps_;
    decays_ = exp(steps_ * rate_);
  }

  void prefetch_row(const Tokens& tokens, int64_t row) const {
    prefetch(tokens.steps[row]);
    for (int64_t at = 0; at < arguments_.head_size; at += kChunk) {
      prefetch(tokens.x[row] + at);
      if (tokens.output.data) prefetch(tokens.output[row] + at);
    }
    for (int64_t at = 0; at < arguments_.state_size; at += kChunk) {
      prefetch(tokens.b[row] + at);
      prefetch(tokens.b[row] + tokens.b_to_c + at);
    }
  }

  template <int Height, int Vectors>
  void update(const Tokens& tokens, int64_t row, int64_t channel, const float* from,
              float* to) const {
    const Arguments& arguments = arguments_;
    const int64_t left = arguments.head_size - channel, stride = arguments.padded_size();
    Floats decays[Height], inflows[Height][Vectors], sums[Height][Vectors];
    const float* b_rows[Height];
#pragma GCC unroll 8
    for (int t = 0; t < Height; ++t) {
      b_rows[t] = tokens.b[row + t];
      decays[t] = broadcast(decays_[t]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Floats x = load_first(tokens.x[row + t] + channel + v * kLanes, left - v * kLanes);
        inflows[t][v] = x * steps_[t];
        sums[t][v] = x * arguments.skips[head_];
      }
    }

    const int64_t size = arguments.state_size, b_to_c = tokens.b_to_c;
    const int64_t next_head = arguments.head_floats;
    for (int64_t n = 0; n < size; ++n, from += stride, to += stride) {
      if (Height == 1) prefetch(from + next_head);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Floats state = load(from + v * kLanes);
#pragma GCC unroll 8
        for (int t = 0; t < Height; ++t) {
          // The product is off the chain from token to token, which keeps that chain short.
          Floats next = broadcast(b_rows[t][n]) * inflows[t][v];
          add_product(next, state, decays[t]);
          state = next;
          add_product(sums[t][v], broadcast(b_rows[t][n + b_to_c]), state);
        }
        store(to + v * kLanes, state);
      }
    }

    if (!tokens.output.data) return;
#pragma GCC unroll 8
    for (int t = 0; t < Height; ++t) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        store_first(tokens.output[row + t] + channel + v * kLanes, sums[t][v], left - v * kLanes);
      }
    }
  }

  const Arguments& arguments_;
  const int64_t head_;
  const Floats rate_;
  const float* state_;
  Floats steps_, decays_;  // A lane for each token in flight.
};

Tokens step_tokens(const Arguments& arguments, int64_t first_row, int64_t head) {
  const int64_t column = head * arguments.head_size, stride = arguments.input.stride;
  const int64_t group = head / (arguments.heads / arguments.groups);
  const float* input = arguments.input[first_row];
  return {
      .x = {input + column, stride},
      .b = {input + arguments.heads * arguments.head_size + group * arguments.state_size, stride},
      .steps = {arguments.steps[first_row] + head, arguments.steps.stride},
      .b_to_c = arguments.groups * arguments.state_size,
      .output = {arguments.output[first_row] + column, arguments.output.stride}};
}

Tokens stashed_tokens(const Arguments& arguments, const float* state) {
  const float *x = state + arguments.state_floats(), *b = x + arguments.head_size;
  const int64_t stride = arguments.stash_stride();
  return {{x, stride}, {b, stride}, {b + arguments.state_size, stride}, 0, {}};
}

void stash(const Arguments& arguments, const Tokens& tokens, int64_t first, int64_t count,
           float* state) {
  for (int64_t draft = 0; draft < count; ++draft) {
    float* row = state + arguments.state_floats() + draft * arguments.stash_stride();
    row = std::copy_n(tokens.x[first + draft], arguments.head_size, row);
    *std::copy_n(tokens.b[first + draft], arguments.state_size, row) = *tokens.steps[first + draft];
  }
}

void scan_head(const Arguments& arguments, int64_t sequence, int64_t head, const Worker& worker) {
  const Recurrence& recurrence = arguments.recurrence;
  const StateMove move = recurrence.moves[sequence];
  const int64_t floats = arguments.state_floats(), offset = head * arguments.head_floats;
  float* const scratch = reinterpret_cast<float*>(worker.workspace);
  float* const state = move.target < 0 ? scratch : recurrence.state(move.target, offset);
  const float* source = recurrence.state(move.source, offset);
  if (!source) source = std::fill_n(state, floats, 0.0f) - floats;

  const Tokens fresh = step_tokens(arguments, recurrence.query_offsets[sequence], head);
  const Tokens stashed = stashed_tokens(arguments, source);
  HeadScan scan(arguments, head, source);
  int64_t seen = -move.accepted;  // Counted from the step's first token.
  const auto commit_up_to = [&](int64_t end) {
    scan.advance(stashed, seen + move.accepted, std::min<int64_t>(end, 0) + move.accepted, state);
    scan.advance(fresh, std::max<int64_t>(seen, 0), end, state);
    seen = end;
  };
  if (float* snapshot = recurrence.state(move.snapshot, offset)) {
    commit_up_to(move.snapshot_tokens);
    std::copy_n(state, floats, snapshot);
  }
  commit_up_to(recurrence.tokens(sequence) - move.drafts);
  scan.advance(fresh, seen, seen + move.drafts, scratch);
  stash(arguments, fresh, seen, move.drafts, state);
}

// Tiles cost the same only if every sequence has one token.
Tiles open(const Arguments& arguments, int) {
  const int64_t sequences = arguments.recurrence.sequences.count();
  return {sequences * arguments.heads, arguments.recurrence.query_offsets[sequences] == sequences};
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  for (int64_t tile = begin; tile < end; ++tile) {
    scan_head(arguments, tile / arguments.heads, tile % arguments.heads, worker);
  }
}

}  // namespace

extern const Kernel kSelectiveScan{
    "selective_scan", sizeof(Arguments), {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
