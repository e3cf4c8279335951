// Mamba-2's recurrence. For each token and head, with dt = clamp(softplus(dt + dt_bias)):
//   state = state * e^(-dt * e^a_log) + B * (dt * x)      output = C . state + D * x
//
// Layout: an input row is x for every head, then B and then C for every group. A state is
// [head][state dimension][head size, padded to a chunk], so channels lie across the lanes and no
// sum crosses them. A tile is one head of one sequence, whose state stays in cache for the whole
// step. Reduction order: token by token, and along the state dimension. Several tokens share one
// load of the state, but each takes the same operations as it would alone, so chunking changes no
// bit.
#include "kernels/matmul/multiply.h"
#include "kernels/recurrent/recurrence.h"
#include "kernels/rows/activations.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  Recurrence recurrence;
  Rows<const float> input;
  Rows<const float> dt;
  const float* dt_bias;
  const float* a_log;
  const float* skip_weights;
  double min_dt;
  double max_dt;
  int64_t heads;
  int64_t head_size;
  int64_t groups;
  int64_t state_size;
  int64_t head_floats;
  Rows<float> output;
  RITORNO_FIELDS(recurrence, input, dt, dt_bias, a_log, skip_weights, min_dt, max_dt, heads,
                 head_size, groups, state_size, head_floats, output)

  int64_t padded_size() const { return round_up(head_size, kChunk); }
  int64_t stash_stride() const { return round_up(head_size + state_size + 1, kChunk); }
};

// Each token in flight takes three registers.
constexpr int kMostTokens = std::min(kAccumulators / 3, kLanes);
constexpr int kChunkVectors = kChunk / kLanes;

// One head's part of some rows.
struct Tokens {
  Rows<const float> x, b, dt;
  int64_t b_to_c;
  Rows<float> output;  // Null if only the state is wanted.
};

class HeadScan {
 public:
  HeadScan(const Arguments& arguments, int64_t head)
      : arguments_(arguments), head_(head), rate_(-exp(broadcast(arguments.a_log[head]))) {}

  int64_t state_floats() const { return arguments_.state_size * arguments_.padded_size(); }

  Tokens step_tokens(int64_t first_row) const {
    const Arguments& arguments = arguments_;
    const int64_t column = head_ * arguments.head_size, stride = arguments.input.stride;
    const int64_t group = head_ / (arguments.heads / arguments.groups);
    const float* input = arguments.input[first_row];
    return {
        .x = {input + column, stride},
        .b = {input + arguments.heads * arguments.head_size + group * arguments.state_size, stride},
        .dt = {arguments.dt[first_row] + head_, arguments.dt.stride},
        .b_to_c = arguments.groups * arguments.state_size,
        .output = {arguments.output[first_row] + column, arguments.output.stride}};
  }

  Tokens stashed_tokens(const float* stash) const {
    const float* b = stash + arguments_.head_size;
    const int64_t stride = arguments_.stash_stride();
    return {{stash, stride}, {b, stride}, {b + arguments_.state_size, stride}, 0, {}};
  }

  void stash(const Tokens& tokens, int64_t row, float* stash, int64_t draft) const {
    float* b =
        std::copy_n(tokens.x[row], arguments_.head_size, stash + draft * arguments_.stash_stride());
    *std::copy_n(tokens.b[row], arguments_.state_size, b) = *tokens.dt[row];
  }

  void advance(const Tokens& tokens, int64_t row, int64_t end, const float* from, float* to) {
    for (; row < end; row += kMostTokens, from = to) {
      const int64_t count = std::min<int64_t>(kMostTokens, end - row);
      discretize(tokens, row, count);
      for (int64_t later = row + count; later < std::min(end, row + 2 * count); ++later) {
        prefetch_row(tokens, later);
      }
      with_height<kMostTokens>(count, [&](auto height) {
        // A lone token is bound by memory, so it takes whole lines of the state.
        constexpr int kVectors = height == 1 ? kChunkVectors : 1;
        for (int64_t at = 0; at < arguments_.head_size; at += kVectors * kLanes) {
          update<height, kVectors>(tokens, row, at, from + at, to + at);
        }
      });
    }
  }

 private:
  void discretize(const Tokens& tokens, int64_t row, int64_t count) {
    static_assert(kMostTokens <= kLanes);
    Floats raw{};
    for (int token = 0; token < count; ++token) raw[token] = *tokens.dt[row + token];
    dt_ = maximum(broadcast(float(arguments_.min_dt)), softplus(raw + arguments_.dt_bias[head_]));
    const Floats limit = broadcast(float(arguments_.max_dt));
    dt_ = dt_ > limit ? limit : dt_;
    decays_ = exp(dt_ * rate_);
  }

  void prefetch_row(const Tokens& tokens, int64_t row) const {
    prefetch(tokens.dt[row]);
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
        inflows[t][v] = x * dt_[t];
        sums[t][v] = x * arguments.skip_weights[head_];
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
  Floats dt_, decays_;  // A lane for each token in flight.
};

Tiles open(const Arguments& arguments, int) {
  return arguments.recurrence.head_tiles(arguments.heads);
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  for (int64_t tile = begin; tile < end; ++tile) {
    const int64_t head = tile % arguments.heads;
    run_head(arguments.recurrence, tile / arguments.heads, head * arguments.head_floats,
             HeadScan(arguments, head), worker);
  }
}

}  // namespace

extern constinit const Kernel kSelectiveScan{
    "selective_scan", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
