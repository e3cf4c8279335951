// Attention within segments of any lengths, with no cache: texts, windows, or whole images.
//
// Layout: an input row is [query heads, key heads, value heads]. Stage one rotates the keys and
// copies them and the values to scratch, [head][segment][keys, values], each as the right-hand side
// of a product and padded with zeros. In stage two a tile is some queries of one segment and head.
// Reduction order: an online softmax in base 2 over blocks of keys, counted from the segment's
// start. So a row's result depends on its own segment alone.
#include <new>

#include "kernels/attention/kv_cache.h"
#include "kernels/attention/rotary.h"
#include "kernels/matmul/multiply.h"

namespace ritorno::RITORNO_ISA {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kKeyGroup = 32;  // Whole panels and whole chunks.
constexpr int kBlockKeys = 256;
constexpr int kTileHeight = kAccumulators / 2;
constexpr int kTileQueries = 96;

// Running totals, so a segment's own counts are the next plan's less its own.
struct SegmentPlan {
  int64_t first_group;
  int64_t first_tile;
};

struct Arguments {
  LiveRows rows;
  LiveRows offset_count;
  const int32_t* offsets;
  Rows<const float> input;
  Rows<const float> angles;  // Null for no rotation.
  int64_t heads;
  int64_t head_size;
  FormatName weight_format;
  double scale;
  int64_t reach;                  // A row sees only so many rows to each side. 0 is no limit.
  const float* bucket_biases;     // [bucket][head], added to the scores. Null for none.
  const float* distance_buckets;  // For each distance from query to key, -farthest to farthest.
  int64_t farthest;
  Rows<float> output;
  std::byte* scratch;
  RITORNO_FIELDS(rows, offset_count, offsets, input, angles, heads, head_size, weight_format, scale,
                 reach, bucket_biases, distance_buckets, farthest, output, scratch)

  int64_t segments() const { return std::max<int64_t>(offset_count.count() - 1, 0); }
  int64_t length(int64_t segment) const { return offsets[segment + 1] - offsets[segment]; }
  int64_t key_size() const { return round_up(head_size, kChunk); }
  int64_t value_size() const { return round_up(head_size, kPanel); }
  int64_t group_elements() const { return kKeyGroup * (key_size() + value_size()); }
  int64_t plan_bytes() const { return round_up(offset_count.capacity * sizeof(SegmentPlan), 64); }
  SegmentPlan* plans() const { return reinterpret_cast<SegmentPlan*>(scratch); }
  const SegmentPlan& totals() const { return plans()[segments()]; }

  const float* head_of(int64_t row, int part, int64_t head) const {
    return input[row] + (part * heads + head) * head_size;
  }
};

// Narrow keys and values save no time unless the processor multiplies them as they are.
template <class Function>
auto with_operands([[maybe_unused]] const Arguments& arguments, Function function) {
#ifdef RITORNO_BF16_DOT
  if (arguments.weight_format == FormatName::bfloat16) return function(BFloat16{});
#endif
  return function(Float32{});
}

// A right-hand side of `depth` steps: [panel][pair][2 cells].
template <class Format>
struct Panels {
  typename Format::Stored* data;
  int64_t depth;

  auto* cell(int64_t column, int64_t step) const {
    return data + column / kPanel * kPanel * depth + step / 2 * 2 * kCell +
           column % kPanel / kLanes * kCell;
  }

  template <int Height>
  void multiply(const typename Format::Operand* left, int64_t column, int64_t first_step,
                int64_t steps, Rows<float> result, bool resume) const {
    const auto* cells = cell(column, first_step);
    multiply_tile<Format, Height, 2>(
        left, steps / kChunk,
        [=](int64_t chunk, int pair, int v) {
          return cells + ((chunk * kPairsPerChunk + pair) * 2 + v) * kCell;
        },
        [](int64_t, int) {}, result, resume);
  }
};

template <class Format>
struct PackedHead {
  Panels<Format> keys, values;

  PackedHead(const Arguments& arguments, int64_t segment, int64_t head) {
    const int64_t padded_length = round_up(arguments.length(segment), kKeyGroup);
    const int64_t group =
        head * arguments.totals().first_group + arguments.plans()[segment].first_group;
    auto* data =
        reinterpret_cast<typename Format::Stored*>(arguments.scratch + arguments.plan_bytes()) +
        group * arguments.group_elements();
    keys = {data, arguments.key_size()};
    values = {data + padded_length * arguments.key_size(), padded_length};
  }
};

int64_t scratch_bytes(const Arguments& arguments, int) {
  const int64_t groups = arguments.rows.capacity / kKeyGroup + arguments.offset_count.capacity;
  return with_operands(arguments, [&]<class Format>(Format) -> int64_t {
    return arguments.plan_bytes() +
           arguments.heads * groups * arguments.group_elements() * sizeof(typename Format::Stored);
  });
}

Tiles plan_segments(const Arguments& arguments, int) {
  SegmentPlan next{0, 0};
  for (int64_t segment = 0; segment < arguments.segments(); ++segment) {
    arguments.plans()[segment] = next;
    next.first_group += divide_up(arguments.length(segment), kKeyGroup);
    next.first_tile += divide_up(arguments.length(segment), kTileQueries);
  }
  arguments.plans()[arguments.segments()] = next;
  return {next.first_group * arguments.heads, true};
}

template <class Format>
void store_cell(typename Format::Stored* cell, Floats first, Floats second) {
  Format::encode(cell, first);
  Format::encode(cell + kLanes, second);
  if constexpr (std::is_same_v<Format, BFloat16>) {
    store(cell, widen_halves(load<Halves>(cell)) | widen_halves(load<Halves>(cell + kLanes)) << 16);
  }
}

// Packs kLanes tokens of one head, of which the first `count` exist. `keys` is room for them.
template <class Format>
void pack_tokens(const Arguments& arguments, int64_t segment, int64_t head, int64_t first,
                 int64_t count, Rows<float> keys) {
  const PackedHead<Format> packed(arguments, segment, head);
  const int64_t first_row = arguments.offsets[segment] + first, size = arguments.head_size;
  for (int64_t token = 0; token < count; ++token) {
    const int64_t row = first_row + token;
    rotate(arguments.head_of(row, 1, head), arguments.angles[row], size, keys[token]);
  }
  for (int64_t at = 0; at < arguments.key_size(); at += kLanes) {
    Floats square[kLanes];
    for (int token = 0; token < kLanes; ++token) {
      square[token] = token < count ? load_first(keys[token] + at, size - at) : Floats{};
    }
    transpose(square);
    for (int step = 0; step < kLanes; step += 2) {
      store_cell<Format>(packed.keys.cell(first, at + step), square[step], square[step + 1]);
    }
  }
  for (int64_t at = 0; at < arguments.value_size(); at += kLanes) {
    const auto value = [&](int token) {
      if (token >= count) return Floats{};
      return load_first(arguments.head_of(first_row + token, 2, head) + at, size - at);
    };
    for (int token = 0; token < kLanes; token += 2) {
      store_cell<Format>(packed.values.cell(at, first + token), value(token), value(token + 1));
    }
  }
}

void pack_groups(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  static_assert(kLanes * kMaxHeadSize * sizeof(float) <= kWorkspaceBytes);
  const Rows<float> keys{reinterpret_cast<float*>(worker.workspace), arguments.key_size()};
  const SegmentPlan* plans = arguments.plans();
  with_operands(arguments, [&]<class Format>(Format) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t group = index / arguments.heads, head = index % arguments.heads;
      const int64_t segment =
          owner_of(plans, arguments.segments(), &SegmentPlan::first_group, group);
      const int64_t first = (group - plans[segment].first_group) * kKeyGroup;
      for (int64_t token = first; token < first + kKeyGroup; token += kLanes) {
        const int64_t count = std::min<int64_t>(kLanes, arguments.length(segment) - token);
        pack_tokens<Format>(arguments, segment, head, token, count, keys);
      }
    }
  });
}

// Lives in a worker's workspace.
template <class Format>
class Queries {
  using Operand = typename Format::Operand;

 public:
  Queries(const Arguments& arguments, int64_t segment, int64_t head, int64_t first_row,
          int64_t rows)
      : arguments_(arguments),
        packed_(arguments, segment, head),
        tiles_(rows, kTileHeight),
        sums_{sum_memory_, arguments.value_size()},
        head_(head),
        first_query_(first_row - arguments.offsets[segment]) {
    const int64_t size = arguments.head_size;
    for (int64_t row = 0; row < rows; ++row) {
      rotate(arguments.head_of(first_row + row, 0, head), arguments.angles[first_row + row], size,
             sums_[row]);
    }
    for (int64_t tile = 0; tile < tiles_.count; ++tile) {
      const int64_t first = tiles_.first(tile);
      pack_tile(queries_ + first * arguments.key_size(), tiles_.size_of(tile), size,
                float(arguments.scale) * kLog2E, [&](int64_t row) { return sums_[first + row]; });
    }
    std::fill_n(sum_memory_, rows * sums_.stride, 0.0f);
    // Finite, so that a block in which a row sees no key leaves it with no NaN.
    std::fill_n(peaks_, rows, std::numeric_limits<float>::lowest());
    std::fill_n(totals_, rows, Floats{});
  }

  void add_keys(int64_t first_key, int64_t keys) {
    for (int64_t tile = 0; tile < tiles_.count; ++tile) {
      with_height<kTileHeight>(tiles_.size_of(tile), [&](auto height) {
        add_keys_to<height>(tiles_.first(tile), first_key, keys);
      });
    }
  }

  void write_row(int64_t row, float* output) const {
    const float scale = 1 / sum_lanes(totals_[row]);
    for (int64_t at = 0; at < arguments_.head_size; at += kLanes) {
      store_first(output + at, load(sums_[row] + at) * scale, arguments_.head_size - at);
    }
  }

 private:
  template <int Height>
  [[gnu::noinline]] void add_keys_to(int64_t first_row, int64_t first_key, int64_t keys) {
    const int64_t padded_keys = round_up(keys, kKeyGroup), depth = arguments_.key_size();
    for (int64_t key = 0; key < padded_keys; key += kPanel) {
      packed_.keys.template multiply<Height>(queries_ + first_row * depth, first_key + key, 0,
                                             depth, {scores_[0] + key, kBlockKeys}, false);
    }
    // Each loop is over all the rows, so that one row's chain of reductions hides behind the
    // next's.
    float rescales[round_up(Height, kLanes)] = {};
    for (int row = 0; row < Height; ++row) {
      by_distance(scores_[row], keys, first_key - first_query_ - first_row - row);
      const float peak = masked_peak(scores_[row], keys, peaks_[first_row + row]);
      rescales[row] = std::exchange(peaks_[first_row + row], peak) - peak;
    }
    for (int row = 0; row < Height; row += kLanes)
      store(rescales + row, exp2(load(rescales + row)));
    for (int row = 0; row < Height; ++row) {
      weigh(scores_[row], keys, first_row + row, rescales[row], weights_ + row * kChunk, Height);
    }
    for (int64_t column = 0; column < sums_.stride; column += kPanel) {
      packed_.values.template multiply<Height>(weights_, column, first_key, round_up(keys, kChunk),
                                               {sums_[first_row] + column, sums_.stride}, true);
    }
  }

  // `distance` is that from the query to the first of the keys.
  void by_distance(float* scores, int64_t keys, int64_t distance) const {
    const Arguments& arguments = arguments_;
    for (int64_t key = 0; arguments.bucket_biases && key < keys; ++key) {
      const int64_t at = std::clamp(distance + key, -arguments.farthest, arguments.farthest);
      const auto bucket = int64_t(arguments.distance_buckets[arguments.farthest + at]);
      scores[key] += arguments.bucket_biases[bucket * arguments.heads + head_] * kLog2E;
    }
    if (arguments.reach) {
      const auto within = [&](int64_t key) { return scores + std::clamp<int64_t>(key, 0, keys); };
      std::fill(scores, within(-arguments.reach - distance), -kInfinity);
      std::fill(within(arguments.reach - distance + 1), scores + keys, -kInfinity);
    }
  }

  // Gives the scores after the last key, up to a whole chunk, no weight.
  static float masked_peak(float* scores, int64_t keys, float earlier_peak) {
    Floats peaks = broadcast(earlier_peak);
    int64_t key = 0;
    for (; key + kLanes <= keys; key += kLanes) peaks = maximum(peaks, load(scores + key));
    for (; key < round_up(keys, kChunk); key += kLanes) {
      const Floats tail =
          lane_numbers() < int32_t(keys - key) ? load(scores + key) : broadcast(-kInfinity);
      store(scores + key, tail);
      peaks = maximum(peaks, tail);
    }
    return max_lanes(peaks);
  }

  // Writes 2^(scores - peak) as one row of a left-hand side, and rescales the row to its new peak.
  void weigh(const float* scores, int64_t keys, int64_t row, float rescale, Operand* weights,
             int height) {
    const float peak = peaks_[row];
    for (int64_t at = 0; at < sums_.stride; at += kLanes) {
      store(sums_[row] + at, load(sums_[row] + at) * rescale);
    }
    Floats total = totals_[row] * rescale;
    for (int64_t key = 0; key < keys; key += kChunk, weights += height * kChunk) {
      for (int at = 0; at < kChunk; at += kLanes) {
        const Floats values = exp2(load(scores + key + at) - peak);
        total += values;
        store_operand(weights + at, values);
      }
    }
    totals_[row] = total;
  }

  const Arguments& arguments_;
  const PackedHead<Format> packed_;
  const EvenSplit tiles_;
  const Rows<float> sums_;
  const int64_t head_, first_query_;
  float peaks_[kTileQueries];
  Floats totals_[kTileQueries];
  alignas(64) float scores_[kTileHeight][kBlockKeys];
  alignas(64) Operand weights_[kTileHeight * kBlockKeys];
  alignas(64) Operand queries_[kTileQueries * kMaxHeadSize];
  alignas(64) float sum_memory_[kTileQueries * kMaxHeadSize];
};

Tiles open_queries(const Arguments& arguments, int) {
  return {arguments.heads * arguments.totals().first_tile, true};
}

void attend(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  const SegmentPlan* plans = arguments.plans();
  const int64_t per_head = arguments.totals().first_tile;
  with_operands(arguments, [&]<class Format>(Format) {
    static_assert(sizeof(Queries<Format>) <= kWorkspaceBytes);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t head = index / per_head, tile = index % per_head;
      const int64_t segment = owner_of(plans, arguments.segments(), &SegmentPlan::first_tile, tile);
      const int64_t length = arguments.length(segment);
      const int64_t first = (tile - plans[segment].first_tile) * kTileQueries;
      const int64_t first_row = arguments.offsets[segment] + first;
      const int64_t rows = std::min<int64_t>(kTileQueries, length - first);
      auto* queries =
          new (worker.workspace) Queries<Format>(arguments, segment, head, first_row, rows);
      const int64_t reach = arguments.reach ? arguments.reach : length;
      const int64_t first_key = std::max<int64_t>(first - reach, 0) / kKeyGroup * kKeyGroup;
      const int64_t last_key = std::min(first + rows + reach, length);
      for (int64_t key = first_key; key < last_key; key += kBlockKeys) {
        queries->add_keys(key, std::min<int64_t>(kBlockKeys, last_key - key));
      }
      for (int64_t row = 0; row < rows; ++row) {
        queries->write_row(row, arguments.output[first_row + row] + head * arguments.head_size);
      }
    }
  });
}

}  // namespace

extern constinit const Kernel kSegmentAttention{
    "segment_attention",
    &kFieldType<Arguments>,
    {kStage<Arguments, plan_segments, pack_groups>, kStage<Arguments, open_queries, attend>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
