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
  Rows<float> output;

  int64_t padded_size() const { return round_up(head_size, kChunk); }
  int64_t head_floats() const { return state_size * padded_size(); }
};

// Each token in flight takes three registers.
constexpr int kMostTokens = kAccumulators / 3;
constexpr int kChunkVectors = kChunk / kLanes;

class HeadScan {
 public:
  HeadScan(const Arguments& arguments, int64_t head)
      : arguments_(arguments),
        head_(head),
        b_column_(arguments.heads * arguments.head_size +
                  head / (arguments.heads / arguments.groups) * arguments.state_size),
        c_column_(b_column_ + arguments.groups * arguments.state_size),
        rate_(-exp(broadcast(arguments.log_rates[head]))) {}

  // Takes the state `from` through the rows [row, end), and leaves it in `to`.
  void advance(int64_t row, int64_t end, const float* from, float* to) {
    for (; row < end; row += kMostTokens, from = to) {
      const int64_t count = std::min<int64_t>(kMostTokens, end - row);
      discretize(row, count);
      for (int64_t later = row + count; later < std::min(end, row + 2 * count); ++later) {
        prefetch_row(later);
      }
      with_height<kMostTokens>(count, [&](auto tokens) {
        // A lone token is bound by memory, so it takes whole lines of the state.
        constexpr int kVectors = tokens == 1 ? kChunkVectors : 1;
        for (int64_t at = 0; at < arguments_.head_size; at += kVectors * kLanes) {
          update<tokens, kVectors>(row, at, from + at, to + at);
        }
      });
    }
  }

 private:
  void discretize(int64_t row, int64_t count) {
    static_assert(kMostTokens <= kLanes);
    Floats raw{};
    for (int token = 0; token < count; ++token) raw[token] = arguments_.steps[row + token][head_];
    steps_ =
        maximum(broadcast(float(arguments_.min_step)), softplus(raw + arguments_.step_bias[head_]));
    const Floats limit = broadcast(float(arguments_.max_step));
    steps_ = steps_ > limit ? limit : steps_;
    decays_ = exp(steps_ * rate_);
  }

  void prefetch_row(int64_t row) const {
    const float* input = arguments_.input[row];
    const int64_t size = arguments_.head_size;
    prefetch(arguments_.steps[row] + head_);
    for (int64_t at = 0; at < size; at += kChunk) {
      prefetch(input + head_ * size + at);
      prefetch(arguments_.output[row] + head_ * size + at);
    }
    for (int64_t at = 0; at < arguments_.state_size; at += kChunk) {
      prefetch(input + b_column_ + at);
      prefetch(input + c_column_ + at);
    }
  }

  template <int Tokens, int Vectors>
  void update(int64_t row, int64_t channel, const float* from, float* to) const {
    const Arguments& arguments = arguments_;
    const int64_t column = head_ * arguments.head_size + channel;
    const int64_t left = arguments.head_size - channel, stride = arguments.padded_size();
    Floats decays[Tokens], inflows[Tokens][Vectors], sums[Tokens][Vectors];
    const float* b_rows[Tokens];
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const float* input = arguments.input[row + t];
      b_rows[t] = input + b_column_;
      decays[t] = broadcast(decays_[t]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Floats x = load_first(input + column + v * kLanes, left - v * kLanes);
        inflows[t][v] = x * steps_[t];
        sums[t][v] = x * arguments.skips[head_];
      }
    }

    const int64_t size = arguments.state_size, b_to_c = c_column_ - b_column_;
    const int64_t next_head = arguments.head_floats();
    for (int64_t n = 0; n < size; ++n, from += stride, to += stride) {
      if (Tokens == 1) prefetch(from + next_head);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Floats state = load(from + v * kLanes);
#pragma GCC unroll 8
        for (int t = 0; t < Tokens; ++t) {
          // The product is off the chain from token to token, which keeps that chain short.
          Floats next = broadcast(b_rows[t][n]) * inflows[t][v];
          add_product(next, state, decays[t]);
          state = next;
          add_product(sums[t][v], broadcast(b_rows[t][n + b_to_c]), state);
        }
        store(to + v * kLanes, state);
      }
    }

#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        store_first(arguments.output[row + t] + column + v * kLanes, sums[t][v], left - v * kLanes);
      }
    }
  }

  const Arguments& arguments_;
  const int64_t head_, b_column_, c_column_;
  const Floats rate_;
  Floats steps_, decays_;  // A lane for each token in flight.
};

void scan_head(const Arguments& arguments, int64_t sequence, int64_t head, const Worker& worker) {
  const Recurrence& recurrence = arguments.recurrence;
  const StateMove move = recurrence.moves[sequence];
  const int64_t floats = arguments.head_floats(), offset = head * floats;
  float* state = recurrence.state(move.target, offset);
  if (!state) state = reinterpret_cast<float*>(worker.workspace);
  const float* from = recurrence.state(move.source, offset);
  if (!from) from = std::fill_n(state, floats, 0.0f) - floats;

  HeadScan scan(arguments, head);
  int64_t row = recurrence.query_offsets[sequence];
  if (float* snapshot = recurrence.state(move.snapshot, offset)) {
    scan.advance(row, row + move.snapshot_tokens, from, state);
    std::copy_n(state, floats, snapshot);
    row += move.snapshot_tokens;
    from = state;
  }
  scan.advance(row, recurrence.query_offsets[sequence + 1], from, state);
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
