// At the last token of each group, a mean of the recent values under a softmax of their gates, for
// each channel. Any other token gets zeros.
//
// Layout: an input row is its values and then its gates, each with a part for every group that is
// spanned, the earliest first. A state is the last inputs, oldest first, and then those of any
// drafts. A tile is some channels of one sequence. Reduction order: from the oldest token.
#include "kernels/recurrent/recurrence.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  Recurrence recurrence;
  Rows<const float> input;
  const int32_t* positions;
  const float* biases;  // Of the gates, with a row for each place in a group.
  int64_t group_keys;
  int64_t groups;
  int64_t channels;
  Rows<float> output;
  RITORNO_FIELDS(recurrence, input, positions, biases, group_keys, groups, channels, output)
};

constexpr int64_t kTileChannels = 128;

void pool(const Arguments& arguments, int64_t sequence, int64_t first_channel) {
  const Recurrence& recurrence = arguments.recurrence;
  const StateMove move = recurrence.moves[sequence];
  const int64_t first_row = recurrence.query_offsets[sequence];
  const int64_t tokens = recurrence.tokens(sequence), keys = arguments.group_keys;
  const int64_t channels = arguments.channels, half = arguments.groups * channels;
  const int64_t width = std::min(kTileChannels, channels - first_channel);
  const int64_t kept = arguments.groups * keys - 1;
  const float* source = recurrence.state(move.source, first_channel);
  const auto input_at = [&](int64_t token) -> const float* {
    if (token >= 0) return arguments.input[first_row + token] + first_channel;
    return source ? source + (token + kept + move.accepted) * 2 * half : nullptr;
  };

  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t position = arguments.positions[first_row + token];
    float* output = arguments.output[first_row + token] + first_channel;
    std::fill_n(output, width, 0.0f);
    if ((position + 1) % keys) continue;
    for (int64_t at = 0; at < width; at += kLanes) {
      const auto each_input = [&](auto visit) {
        for (int64_t place = std::max<int64_t>(kept - position, 0); place <= kept; ++place) {
          const int64_t column = place / keys * channels + at, left = width - at;
          const float* own = input_at(token - kept + place);
          const float* bias = arguments.biases + place % keys * half + first_channel + column;
          visit(own ? load_first(own + column, left) : Floats{},
                load_first(bias, left) + (own ? load_first(own + half + column, left) : Floats{}));
        }
      };
      Floats peak = broadcast(-kInfinity), total{}, sum{};
      each_input([&](Floats, Floats gate) { peak = maximum(peak, gate); });
      each_input([&](Floats value, Floats gate) {
        const Floats weight = exp(gate - peak);
        total += weight;
        sum = multiply_add(weight, value, sum);
      });
      store_first(output + at, sum / total, width - at);
    }
  }

  // Rows only move towards the start, so the target may be the source.
  const auto save = [&](int32_t slot, int64_t seen, int64_t drafts) {
    float* state = recurrence.state(slot, first_channel);
    for (int64_t row = 0; state && row < kept + drafts; ++row, state += 2 * half) {
      const float* own = input_at(seen - kept + row);
      for (int64_t part = 0; part < 2 * half; part += channels) {
        own ? std::memmove(state + part, own + part, width * sizeof(float))
            : std::memset(state + part, 0, width * sizeof(float));
      }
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
  for (int64_t tile = begin; tile < end; ++tile) {
    pool(arguments, tile / per_sequence, tile % per_sequence * kTileChannels);
  }
}

}  // namespace

extern constinit const Kernel kPoolGroups{
    "pool_groups", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
