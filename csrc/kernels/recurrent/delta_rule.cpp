// The gated delta rule. For each token and value head, with q and k scaled to unit length:
//   S *= e^(-e^a_log * softplus(a + dt_bias))
//     or with a floor, e^(floor * sigmoid(e^a_log * (a + dt_bias)))
//   S += k (x) sigmoid(b) * (v - k . S)            output = q . S / sqrt(key size)
// A head has one `a`, or else one for each dimension of its keys.
//
// Layout: an input row is q and then k for every key head, and then v for every value head. A
// head's state is [strip][key dimension][kStrip value dimensions], so no sum crosses the lanes, and
// a strip stays in the first-level cache for a block of tokens. A tile is one value head of one
// sequence. Reduction order: token by token, and along the key dimension. The pass that updates the
// state also makes the next token's k . S, in the order of a pass of its own, so chunking changes
// no bit.
#include <cmath>

#include "kernels/recurrent/recurrence.h"
#include "kernels/rows/activations.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  Recurrence recurrence;
  Rows<const float> input;
  Rows<const float> a;
  Rows<const float> b;
  const float* dt_bias;
  const float* a_log;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_size;
  int64_t value_size;
  int64_t head_floats;
  int64_t decays_by_channel;
  double decay_floor;
  Rows<float> output;
  RITORNO_FIELDS(recurrence, input, a, b, dt_bias, a_log, key_heads, value_heads, key_size,
                 value_size, head_floats, decays_by_channel, decay_floor, output)
};

constexpr int kStrip = 32;  // DELTA_STRIP in ir/buffers.py. With keys of 128, it takes 16 KB.
// Each vector in flight takes three registers.
constexpr int kVectors = std::min(kStrip / kLanes, kAccumulators >= 12 ? kAccumulators / 3 : 2);
constexpr int kBlockTokens = 16;
constexpr int kLineFloats = 16;
constexpr int kMaxKeySize = 256;  // MAX_DELTA_KEY_SIZE in ir/ops/delta_rule.py.

// One head's part of some rows.
struct Tokens {
  Rows<const float> q, k, v, a, b;
  Rows<float> output;  // Null if only the state is wanted.
};

float inverse_length(const float* values, int64_t size) {
  Floats squares{};
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats part = load_first(values + at, size - at);
    squares = multiply_add(part, part, squares);
  }
  return 1 / std::sqrt(sum_lanes(squares) + 1e-6f);
}

template <bool ByChannel>
class DeltaHead {
 public:
  DeltaHead(const Arguments& arguments, int64_t head)
      : arguments_(arguments), head_(head), key_size_(arguments.key_size) {}

  int64_t state_floats() const { return round_up(arguments_.value_size, kStrip) * key_size_; }

  Tokens step_tokens(int64_t first_row) const {
    const Arguments& arguments = arguments_;
    const int64_t keys = arguments.key_heads * key_size_, stride = arguments.input.stride;
    const int64_t key_head = head_ / (arguments.value_heads / arguments.key_heads);
    const int64_t column = head_ * arguments.value_size;
    const float* input = arguments.input[first_row];
    return {.q = {input + key_head * key_size_, stride},
            .k = {input + keys + key_head * key_size_, stride},
            .v = {input + 2 * keys + column, stride},
            .a = {arguments.a[first_row] + head_ * decays(), arguments.a.stride},
            .b = {arguments.b[first_row] + head_, arguments.b.stride},
            .output = {arguments.output[first_row] + column, arguments.output.stride}};
  }

  // A stashed draft is k, v, a and b. It has no output, so its k stands in for its q.
  Tokens stashed_tokens(const float* stash) const {
    const int64_t stride = stash_stride();
    const float *v = stash + key_size_, *a = v + arguments_.value_size;
    return {{stash, stride}, {stash, stride}, {v, stride}, {a, stride}, {a + decays(), stride}, {}};
  }

  void stash(const Tokens& tokens, int64_t row, float* stash, int64_t draft) const {
    float* v = std::copy_n(tokens.k[row], key_size_, stash + draft * stash_stride());
    float* gates = std::copy_n(tokens.v[row], arguments_.value_size, v);
    *std::copy_n(tokens.a[row], decays(), gates) = *tokens.b[row];
  }

  void advance(const Tokens& tokens, int64_t row, int64_t end, const float* from, float* to) {
    for (; row < end; row += kBlockTokens, from = to) {
      const int64_t count = std::min<int64_t>(kBlockTokens, end - row);
      prepare_scalars(tokens, row, count);
      for (int64_t column = 0; column < arguments_.value_size; column += kVectors * kLanes) {
        const int64_t at = column / kStrip * kStrip * key_size_ + column % kStrip;
        run_columns(tokens, row, count, column ? row : end, column, from + at, to + at);
      }
    }
  }

 private:
  int64_t decays() const { return ByChannel ? key_size_ : 1; }
  int64_t stash_stride() const { return key_size_ + arguments_.value_size + decays() + 1; }

  Floats decay_of(Floats biased) const {
    const Floats rate = exp(broadcast(arguments_.a_log[head_]));
    const float floor = float(arguments_.decay_floor);
    return exp(floor ? floor * sigmoid(rate * biased) : -rate * softplus(biased));
  }

  // The lengths of q and k scale sums of the state, which saves making scaled copies of them.
  void prepare_scalars(const Tokens& tokens, int64_t row, int64_t count) {
    const float output_scale = 1 / std::sqrt(float(key_size_));
    float a[kBlockTokens] = {}, b[kBlockTokens] = {};
    for (int64_t token = 0; token < count; ++token) {
      a[token] = *tokens.a[row + token];
      b[token] = *tokens.b[row + token];
      key_scales_[token] = inverse_length(tokens.k[row + token], key_size_);
      query_scales_[token] = inverse_length(tokens.q[row + token], key_size_) * output_scale;
    }
    for (int64_t at = 0; at < count; at += kLanes) {
      store(decays_ + at,
            ByChannel ? broadcast(1) : decay_of(load(a + at) + arguments_.dt_bias[head_]));
      store(betas_ + at, sigmoid(load(b + at)));
    }
    for (int64_t token = 0; ByChannel && token < count; ++token) {
      for (int64_t at = 0; at < key_size_; at += kLanes) {
        const int64_t left = key_size_ - at;
        const Floats bias = load_first(arguments_.dt_bias + head_ * key_size_ + at, left);
        const Floats decay = decay_of(load_first(tokens.a[row + token] + at, left) + bias);
        store(channel_decays_[token] + at, decay);
        store(decayed_keys_[token] + at, decay * load_first(tokens.k[row + token] + at, left));
      }
    }
  }

  // Times the state, it gives what a token recalls, but for the decay of the whole head.
  const float* recalling_key(const Tokens& tokens, int64_t row, int64_t token) const {
    return ByChannel ? decayed_keys_[token] : tokens.k[row];
  }

  // Rows lie too far apart for a hardware prefetcher.
  void prefetch_row(const Tokens& tokens, int64_t row) const {
    prefetch(tokens.a[row]);
    prefetch(tokens.b[row]);
    for (int64_t at = 0; at < key_size_; at += kLineFloats) {
      prefetch(tokens.q[row] + at);
      prefetch(tokens.k[row] + at);
    }
    for (int64_t at = 0; at < arguments_.value_size; at += kLineFloats) {
      prefetch(tokens.v[row] + at);
      if (tokens.output.data) prefetch(tokens.output[row] + at);
    }
  }

  // Takes kVectors vectors of a strip through a block of tokens, and meanwhile fetches the next
  // block's rows before `fetch_end`.
  void run_columns(const Tokens& tokens, int64_t row, int64_t count, int64_t fetch_end,
                   int64_t column, const float* from, float* to) const {
    const int64_t left = arguments_.value_size - column;
    Floats recalled[kVectors] = {};  // k . S, before the decay.
    recall(recalling_key(tokens, row, 0), from, recalled);
    for (int64_t token = 0; token < count; ++token, ++row, from = to) {
      if (row + count < fetch_end) prefetch_row(tokens, row + count);
      const float key_scale = key_scales_[token];
      Floats deltas[kVectors], sums[kVectors] = {};
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats value = load_first(tokens.v[row] + column + v * kLanes, left - v * kLanes);
        deltas[v] =
            (value - recalled[v] * (decays_[token] * key_scale)) * (betas_[token] * key_scale);
        recalled[v] = Floats{};
      }
      if (token + 1 < count) {
        update<true>(tokens, row, token, deltas, from, to, sums, recalled);
      } else {
        update<false>(tokens, row, token, deltas, from, to, sums, recalled);
      }
      if (!tokens.output.data) continue;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        store_first(tokens.output[row] + column + v * kLanes, sums[v] * query_scales_[token],
                    left - v * kLanes);
      }
    }
  }

  // Decoding is bound by memory. The two passes over a strip each fetch half of the next strip.
  void prefetch_next_strip(const float* strip, int64_t half, int64_t dimension) const {
    prefetch(strip + key_size_ * kStrip + (half * key_size_ + dimension) * kLineFloats);
  }

  [[gnu::always_inline]] void recall(const float* k, const float* state,
                                     Floats (&recalled)[kVectors]) const {
    for (int64_t n = 0; n < key_size_; ++n) {
      prefetch_next_strip(state, 0, n);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        add_product(recalled[v], broadcast(k[n]), load(state + n * kStrip + v * kLanes));
      }
    }
  }

  template <bool RecallsNext>
  [[gnu::always_inline]] void update(const Tokens& tokens, int64_t row, int64_t token,
                                     const Floats (&deltas)[kVectors], const float* from, float* to,
                                     Floats (&sums)[kVectors], Floats (&recalled)[kVectors]) const {
    const float *q = tokens.q[row], *k = tokens.k[row], head_decay = decays_[token];
    const float* next_k = recalling_key(tokens, row + RecallsNext, token + RecallsNext);
    const int64_t size = key_size_;
    for (int64_t n = 0; n < size; ++n) {
      if (!RecallsNext) prefetch_next_strip(from, 1, n);
      const float key = k[n], query = q[n], next_key = next_k[n];
      const float decay = ByChannel ? channel_decays_[token][n] : head_decay;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Floats state = load(from + n * kStrip + v * kLanes) * decay;
        add_product(state, broadcast(key), deltas[v]);
        store(to + n * kStrip + v * kLanes, state);
        add_product(sums[v], broadcast(query), state);
        if (RecallsNext) add_product(recalled[v], broadcast(next_key), state);
      }
    }
  }

  const Arguments& arguments_;
  const int64_t head_;
  const int64_t key_size_;
  float decays_[kBlockTokens], betas_[kBlockTokens];
  float key_scales_[kBlockTokens], query_scales_[kBlockTokens];
  static constexpr int kChannels = ByChannel ? kMaxKeySize : kLanes;
  float channel_decays_[kBlockTokens][kChannels], decayed_keys_[kBlockTokens][kChannels];
};

Tiles open(const Arguments& arguments, int) {
  return arguments.recurrence.head_tiles(arguments.value_heads);
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  for (int64_t tile = begin; tile < end; ++tile) {
    const int64_t head = tile % arguments.value_heads;
    const auto run_as = [&](auto own) {
      run_head(arguments.recurrence, tile / arguments.value_heads, head * arguments.head_floats,
               own, worker);
    };
    arguments.decays_by_channel ? run_as(DeltaHead<true>(arguments, head))
                                : run_as(DeltaHead<false>(arguments, head));
  }
}

}  // namespace

extern constinit const Kernel kDeltaRule{
    "delta_rule", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
