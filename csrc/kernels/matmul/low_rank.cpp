// output[row] = bias + B (A input[row]), with the A and B of the row's adapter slot.
//
// Layout: ir/adapter_layout.py gives that of a slot's weights and of its parts. A tile is one part,
// for a few rows that have the same slot, so that they share the reading of its weights.
// With a routing, the parts are each expert's in turn, and a tile is one of a row's experts.
// Reduction order: lane by lane along the input, then across the lanes; then rank by rank. A row
// has sums of its own, so the rows beside it change nothing.
#include "kernels/matmul/routing.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

constexpr int kGroupRows = 4;
constexpr int kRanks = kAccumulators >= 16 ? 4 : 2;  // Divides any stored rank.
constexpr int kBlock = 32;                           // Divides any stored width.
constexpr int kPrefetchBytes = 4096;

struct Part {
  int32_t first_column, columns, rank, offset;
};

struct Group {
  int32_t slot, count, rows[kGroupRows];
};

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  int64_t inputs;
  Rows<const float> slots;
  int64_t slot_count;
  Rows<const int32_t> parts;
  int64_t part_count;
  const std::byte* weights;
  int64_t slot_bytes;
  int64_t is_bfloat16;
  Rows<const float> bias;
  const int32_t* tokens;  // If there are any, the input is 1 at a row's token and 0 elsewhere.
  Routing routing;
  int64_t experts;
  int64_t input_step;  // From the input of one of a row's experts to the next one's.
  Rows<float> output;
  std::byte* scratch;
  RITORNO_FIELDS(rows, input, inputs, slots, slot_count, parts, part_count, weights, slot_bytes,
                 is_bfloat16, bias, tokens, routing, experts, input_step, output, scratch)

  Group* groups() const { return reinterpret_cast<Group*>(scratch); }
};

int64_t scratch_bytes(const Arguments& arguments, int) {
  return arguments.rows.capacity * sizeof(Group) + arguments.slot_count * sizeof(int32_t);
}

Tiles group_rows(const Arguments& arguments, int) {
  if (arguments.routing.words) return {arguments.rows.count() * arguments.routing.top_k, true};
  Group* groups = arguments.groups();
  auto* open = reinterpret_cast<int32_t*>(groups + arguments.rows.capacity);
  std::fill_n(open, arguments.slot_count, -1);
  int32_t count = 0;
  for (int32_t row = 0; row < arguments.rows.count(); ++row) {
    const auto slot = int32_t(*arguments.slots[row]);
    if (open[slot] < 0 || groups[open[slot]].count == kGroupRows) {
      groups[open[slot] = count++] = {slot, 0, {}};
    }
    Group& group = groups[open[slot]];
    group.rows[group.count++] = row;
  }
  return {count * arguments.part_count, true};
}

inline Floats widened(const float* weights) { return load(weights); }
inline Floats widened(const uint16_t* weights) {
  return Floats(widen_halves(load<Halves>(weights)) << 16);
}

// A is [rank / 4][block of inputs][4 ranks][32], so that it is read from start to end.
template <int Height, class Stored>
void shrink(const Arguments& arguments, const Group& group, const Stored* a, int64_t rank,
            float* shrunk) {
  const int64_t inputs = arguments.inputs, blocks = divide_up(inputs, kBlock);
  if (arguments.tokens) {
    for (int64_t at = 0; at < rank * Height; ++at) {
      const int64_t one = at / Height, token = arguments.tokens[group.rows[at % Height]];
      const Stored* cells = a + ((one / 4 * blocks + token / kBlock) * 4 + one % 4) * kBlock;
      shrunk[at] = widened(cells + token % kBlock / kLanes * kLanes)[token % kLanes];
    }
    return;
  }
  for (int64_t first = 0; first < rank; first += kRanks) {
    const Stored* cells = a + (first / 4 * blocks * 4 + first % 4) * kBlock;
    Floats sums[Height][kRanks] = {};
    for (int64_t block = 0; block < blocks; ++block, cells += 4 * kBlock) {
      for (int line = 0; line < int(4 * kBlock * sizeof(Stored)); line += 64) {
        prefetch(reinterpret_cast<const std::byte*>(cells) + kPrefetchBytes + line);
      }
      for (int lane = 0; lane < kBlock; lane += kLanes) {
        const int64_t at = block * kBlock + lane;
        if (at >= inputs) break;
        Floats weights[kRanks];
        for (int one = 0; one < kRanks; ++one) weights[one] = widened(cells + one * kBlock + lane);
        for (int row = 0; row < Height; ++row) {
          const Floats values = load_first(arguments.input[group.rows[row]] + at, inputs - at);
          for (int one = 0; one < kRanks; ++one) {
            sums[row][one] = multiply_add(values, weights[one], sums[row][one]);
          }
        }
      }
    }
    for (int row = 0; row < Height; ++row) {
      for (int one = 0; one < kRanks; ++one) {
        shrunk[(first + one) * Height + row] = sum_lanes(sums[row][one]);
      }
    }
  }
}

// B is [block of columns][rank][32].
template <int Height, class Stored>
void expand(const Arguments& arguments, const Group& group, const Part& part, const Stored* b,
            const float* shrunk) {
  constexpr int kVectors = 2;
  for (int64_t at = 0; at < part.columns; at += kVectors * kLanes) {
    const Stored* cells = b + at / kBlock * part.rank * kBlock + at % kBlock;
    Floats sums[Height][kVectors] = {};
    for (int64_t one = 0; one < part.rank; ++one, cells += kBlock) {
      prefetch(reinterpret_cast<const std::byte*>(cells) + kPrefetchBytes);
      for (int v = 0; v < kVectors; ++v) {
        const Floats weights = widened(cells + v * kLanes);
        for (int row = 0; row < Height; ++row) {
          sums[row][v] = multiply_add(broadcast(shrunk[one * Height + row]), weights, sums[row][v]);
        }
      }
    }
    for (int v = 0; v < kVectors && at + v * kLanes < part.columns; ++v) {
      const int64_t column = part.first_column + at + v * kLanes;
      const int64_t left = part.columns - at - v * kLanes;
      for (int row = 0; row < Height; ++row) {
        const Floats bias = arguments.bias.data
                                ? load_first(arguments.bias[group.rows[row]] + column, left)
                                : Floats{};
        store_first(arguments.output[group.rows[row]] + column, sums[row][v] + bias, left);
      }
    }
  }
}

template <class Stored, int Height = kGroupRows>
void apply(const Arguments& arguments, const Group& group, const Part& part, float* shrunk) {
  if constexpr (Height > 1) {
    if (group.count < Height) return apply<Stored, Height - 1>(arguments, group, part, shrunk);
  }
  const auto* a =
      reinterpret_cast<const Stored*>(arguments.weights + group.slot * arguments.slot_bytes) +
      part.offset;
  shrink<Height>(arguments, group, a, part.rank, shrunk);
  expand<Height>(arguments, group, part, a + part.rank * round_up(arguments.inputs, kBlock),
                 shrunk);
}

void run_part(const Arguments& arguments, const Group& group, int64_t number, int64_t moved_columns,
              const Worker& worker) {
  auto* shrunk = reinterpret_cast<float*>(worker.workspace);
  auto part = load<Part>(arguments.parts[group.slot] + number * 4);
  part.first_column += moved_columns;
  if (arguments.is_bfloat16) {
    apply<uint16_t>(arguments, group, part, shrunk);
  } else {
    apply<float>(arguments, group, part, shrunk);
  }
}

void run_expert(Arguments arguments, int32_t row, int64_t choice, const Worker& worker) {
  const Group group{int32_t(*arguments.slots[row]), 1, {row}};
  const int64_t expert = arguments.routing.expert(row, choice);
  const int64_t each = arguments.part_count / arguments.experts;
  const auto last = load<Part>(arguments.parts[group.slot] + (each - 1) * 4);
  arguments.input.data += choice * arguments.input_step;
  for (int64_t part = expert * each; part < (expert + 1) * each; ++part) {
    run_part(arguments, group, part, (choice - expert) * (last.first_column + last.columns),
             worker);
  }
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  const int64_t top_k = arguments.routing.top_k, parts = arguments.part_count;
  for (int64_t tile = begin; tile < end; ++tile) {
    if (arguments.routing.words) {
      run_expert(arguments, tile / top_k, tile % top_k, worker);
    } else {
      run_part(arguments, arguments.groups()[tile / parts], tile % parts, 0, worker);
    }
  }
}

}  // namespace

extern constinit const Kernel kLowRank{"low_rank",
                                       &kFieldType<Arguments>,
                                       {kStage<Arguments, group_rows, run>},
                                       scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
