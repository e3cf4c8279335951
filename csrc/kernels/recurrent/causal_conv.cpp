// output = activation(bias + each channel's last few inputs, weighted), carried on from step to
// step.
//
// Layout: weights are [tap][channel], and a state is the last taps - 1 inputs, oldest first, and
// then those of any drafts. A tile is some channels of one sequence.
// Reduction order: the bias, then the taps from the oldest.
#include "kernels/recurrent/recurrence.h"
#include "kernels/rows/activations.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  Recurrence recurrence;
  Rows<const float> input;
  const float* weights;
  const float* bias;
  int64_t taps;
  int64_t channels;
  Activation activation;
  Rows<float> output;
  RITORNO_FIELDS(recurrence, input, weights, bias, taps, channels, activation, output)
};

constexpr int64_t kTileChannels = 256;
constexpr int kMaxTaps = 16;  // MAX_CONV_TAPS in ir/ops/causal_conv.py.
constexpr float kZeros[kTileChannels] = {};

void convolve(const Arguments& arguments, int64_t sequence, int64_t first_channel, auto activate) {
  const Recurrence& recurrence = arguments.recurrence;
  const StateMove move = recurrence.moves[sequence];
  const int64_t first_row = recurrence.query_offsets[sequence],
                tokens = recurrence.tokens(sequence);
  const int64_t channels = arguments.channels, kept = arguments.taps - 1;
  const int64_t width = std::min(kTileChannels, channels - first_channel);
  const float* source = recurrence.state(move.source, first_channel);
  const auto input_at = [&](int64_t token) {
    if (token >= 0) return arguments.input[first_row + token] + first_channel;
    return source ? source + (token + kept + move.accepted) * channels : kZeros;
  };

  const float* weights = arguments.weights + first_channel;
  const float* bias = arguments.bias ? arguments.bias + first_channel : kZeros;
  for (int64_t token = 0; token < tokens; ++token) {
    const float* window[kMaxTaps];
    for (int64_t tap = 0; tap <= kept; ++tap) window[tap] = input_at(token - kept + tap);
    const float* later = input_at(std::min(token + 2, tokens - 1));
    float* output = arguments.output[first_row + token] + first_channel;
    for (int64_t at = 0; at < width; at += kLanes) {
      const int64_t left = width - at;
      prefetch(later + at);
      Floats sum = load_first(bias + at, left);
      for (int64_t tap = 0; tap <= kept; ++tap) {
        sum = multiply_add(load_first(weights + tap * channels + at, left),
                           load_first(window[tap] + at, left), sum);
      }
      store_first(output + at, activate(sum), left);
    }
  }

  // Rows only move towards the start, so the target may be the source.
  const auto save = [&](int32_t slot, int64_t seen, int64_t drafts) {
    float* state = recurrence.state(slot, first_channel);
    for (int64_t row = 0; state && row < kept + drafts; ++row) {
      std::memmove(state + row * channels, input_at(seen - kept + row), width * sizeof(float));
    }
  };
  save(move.snapshot, move.snapshot_tokens, 0);
  save(move.target, tokens - move.drafts, move.drafts);
}

Tiles open(const Arguments& arguments, int) {
  return {arguments.recurrence.sequences.count() * divide_up(arguments.channels, kTileChannels)};
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  const int64_t per_sequence = divide_up(arguments.channels, kTileChannels);
  with_activation(arguments.activation, [&](auto activate) {
    for (int64_t tile = begin; tile < end; ++tile) {
      convolve(arguments, tile / per_sequence, tile % per_sequence * kTileChannels, activate);
    }
  });
}

}  // namespace

extern constinit const Kernel kCausalConv{
    "causal_conv", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
