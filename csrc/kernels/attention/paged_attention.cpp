// Causal attention over the paged cache, for any mix of prefill and decode and for any length.
//
// A sequence's rows are (token, query head of one KV head), so a KV head is read once for all its
// query heads. A tile is up to kMaxQueryRows of them, or, where a few long sequences would leave
// threads idle, a single stripe of them; stage two then merges the stripes.
// In a sparse layer, each token of a tile runs alone, over a copy of the keys that it has chosen.
// Layout of scratch: a SequencePlan for each sequence and one more, the stripes' accumulators, and
// each worker's chosen keys.
// Reduction order: see online_softmax.h.
#include <new>

#include "kernels/attention/chosen_keys.h"
#include "kernels/attention/online_softmax.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows sequences;
  const int32_t* query_offsets;
  const int32_t* context_lengths;  // Including this step's tokens.
  const int32_t* table_rows;
  Rows<const int32_t> block_table;
  Rows<const float> queries;
  int64_t query_heads;
  KvCache cache;
  double scale;
  double cap;
  int64_t window;                // Keys that a token sees, itself included; 0 for all.
  int64_t is_chunked;            // Whether a window starts at a multiple of its length.
  int64_t skipped_keys;          // The first positions, which have none.
  const float* sinks;            // One for each query head, if there are any.
  const int32_t* later_keys;     // For each token, how many after itself it sees too, if any does.
  Rows<const int32_t> selected;  // For each token, a bit for each group of keys, or of pooled keys.
  int64_t head_words;            // From one KV head's bits to the next one's.
  int64_t group_keys;
  PooledKeys pooled;   // If there are any, a token sees whole groups' beside its window.
  int64_t most_keys;   // That a token can choose; 0 unless the layer is sparse.
  int64_t dense_keys;  // A token that has no more chooses them all.
  Rows<float> output;
  std::byte* scratch;
  RITORNO_FIELDS(sequences, query_offsets, context_lengths, table_rows, block_table, queries,
                 query_heads, cache, scale, cap, window, is_chunked, skipped_keys, sinks,
                 later_keys, selected, head_words, group_keys, pooled, most_keys, dense_keys,
                 output, scratch)

  int64_t group() const { return query_heads / cache.heads; }
  int64_t rows(int64_t sequence) const {
    return (query_offsets[sequence + 1] - query_offsets[sequence]) * group();
  }
  int64_t first_key(int64_t end_key) const {
    if (!window) return skipped_keys;
    return std::max(skipped_keys, is_chunked ? (end_key - 1) / window * window : end_key - window);
  }
};

// Running totals, so a sequence's own counts are the next plan's less its own.
struct SequencePlan {
  int64_t first_tile;
  int64_t first_split;  // In KV heads that are run stripe by stripe.
};

// A KV head is split if it is more than 1 / (kSharesPerThread * threads) of the launch's work,
// which also bounds how many can be.
constexpr int64_t kSharesPerThread = 8;
constexpr int64_t kMaxSplitRows = 16;
constexpr int64_t kMinSplitKeys = kStripes * kBlockKeys;

SequencePlan* plans(const Arguments& arguments) {
  return reinterpret_cast<SequencePlan*>(arguments.scratch);
}

int64_t plan_bytes(const Arguments& arguments) {
  return round_up((arguments.sequences.capacity + 1) * sizeof(SequencePlan), 64);
}

int64_t stripe_floats(const Arguments& arguments) {
  return Accumulator::floats(kMaxSplitRows, arguments.cache.padded_value_size());
}

// Where a worker's chosen keys start.
int64_t chosen_offset(const Arguments& arguments, int threads, int worker) {
  const int64_t stripes = kSharesPerThread * threads * kStripes * stripe_floats(arguments);
  return plan_bytes(arguments) + round_up(stripes * sizeof(float), 64) +
         worker * ChosenKeys::bytes(arguments.cache, arguments.most_keys);
}

int64_t scratch_bytes(const Arguments& arguments, int threads) {
  return chosen_offset(arguments, threads, threads);
}

Accumulator stripe_accumulator(const Arguments& arguments, int64_t split, int stripe,
                               int64_t rows) {
  float* stripes = reinterpret_cast<float*>(arguments.scratch + plan_bytes(arguments));
  return {stripes + (split * kStripes + stripe) * stripe_floats(arguments), rows,
          arguments.cache.padded_value_size()};
}

Tiles plan_tiles(const Arguments& arguments, int threads) {
  const int64_t sequences = arguments.sequences.count(), heads = arguments.cache.heads;
  const auto keys = [&](int64_t sequence) {
    const int64_t length = arguments.context_lengths[sequence];
    const int64_t pooled = arguments.pooled.rows.data ? length / arguments.group_keys : 0;
    const int64_t all = length - arguments.first_key(length) + pooled;
    return arguments.most_keys ? std::min(all, arguments.most_keys) : all;
  };
  int64_t all_work = 0;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    all_work += heads * arguments.rows(sequence) * keys(sequence);
  }
  // With most threads idle, even two blocks are worth sharing out.
  const int64_t least_keys = 4 * sequences * heads <= threads ? kBlockKeys + 1 : kMinSplitKeys;
  SequencePlan next{0, 0};
  bool all_are_narrow = true;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    plans(arguments)[sequence] = next;
    const int64_t rows = arguments.rows(sequence);
    const bool split = threads > 1 && rows <= kMaxSplitRows && keys(sequence) >= least_keys &&
                       rows * keys(sequence) * kSharesPerThread * threads > all_work;
    all_are_narrow &= rows <= kMaxSplitRows;
    next.first_tile += heads * (split ? kStripes : divide_up(rows, kMaxQueryRows));
    next.first_split += split ? heads : 0;
  }
  plans(arguments)[sequences] = next;
  // Narrow tiles wait on memory, so each fetches for the next of its run.
  return {next.first_tile, all_are_narrow};
}

int64_t owner(const Arguments& arguments, int64_t SequencePlan::* field, int64_t index) {
  return owner_of(plans(arguments), arguments.sequences.count(), field, index);
}

// Some rows of one sequence and KV head.
struct RowRange {
  int64_t sequence, head, first, count;

  template <class T>
  T* locate(const Arguments& arguments, Rows<T> buffer, int64_t row, int64_t head_size) const {
    return buffer[token(arguments, row)] + query_head(arguments, row) * head_size;
  }

  int64_t token(const Arguments& arguments, int64_t row) const {
    return arguments.query_offsets[sequence] + (first + row) / arguments.group();
  }

  int64_t query_head(const Arguments& arguments, int64_t row) const {
    return head * arguments.group() + (first + row) % arguments.group();
  }

  int64_t position(const Arguments& arguments, int64_t row) const {
    return arguments.context_lengths[sequence] - arguments.query_offsets[sequence + 1] +
           token(arguments, row);
  }

  int64_t first_key(const Arguments& arguments, int64_t row) const {
    return arguments.first_key(position(arguments, row) + 1);
  }

  int64_t end_key(const Arguments& arguments, int64_t row) const {
    const int64_t later = arguments.later_keys ? arguments.later_keys[token(arguments, row)] : 0;
    return position(arguments, row) + 1 + later;
  }

  void write(const Arguments& arguments, const Accumulator& total) const {
    for (int64_t row = 0; row < count; ++row) {
      const int64_t size = arguments.cache.value_size;
      const float* sink = arguments.sinks ? arguments.sinks + query_head(arguments, row) : nullptr;
      total.write_row(row, locate(arguments, arguments.output, row, size), size, sink);
    }
  }
};

struct Tile {
  RowRange range;
  KeyWalk walk;
  int64_t split;  // Whose stripe it is, or -1 if it runs them all.
};

Tile tile_at(const Arguments& arguments, int64_t index) {
  const int64_t sequence = owner(arguments, &SequencePlan::first_tile, index);
  const SequencePlan plan = plans(arguments)[sequence], next = plans(arguments)[sequence + 1];
  const int64_t per_head = (next.first_tile - plan.first_tile) / arguments.cache.heads;
  const int64_t head = (index - plan.first_tile) / per_head;
  const int64_t part = (index - plan.first_tile) % per_head;
  const bool is_split = next.first_split > plan.first_split;
  // Later rows see more keys. They go first, so that the stage ends on its cheapest tiles.
  const int64_t first = is_split ? 0 : (per_head - 1 - part) * kMaxQueryRows;
  const RowRange range{sequence, head, first,
                       std::min<int64_t>(kMaxQueryRows, arguments.rows(sequence) - first)};
  const KeyWalk walk{.cache = &arguments.cache,
                     .block_table = arguments.block_table[arguments.table_rows[sequence]],
                     .head = head,
                     .first_key = range.first_key(arguments, 0),
                     .end_key = range.end_key(arguments, range.count - 1),
                     .first_stripe = is_split ? part : 0,
                     .end_stripe = is_split ? part + 1 : kStripes};
  return {range, walk, is_split ? plan.first_split + head : -1};
}

template <class Format>
struct Workspace {
  QueryTile<Format> queries;
  alignas(64) float accumulators[2][Accumulator::floats(kMaxQueryRows, kMaxHeadSize)];

  // With `sees_all`, every row attends to all of the walk's keys.
  Workspace(const Arguments& arguments, const RowRange& range, const KeyWalk& walk,
            const KeyWalk* following, bool sees_all)
      : queries(walk, following, range.count) {
    const float* rows[kMaxQueryRows];
    for (int64_t row = 0; row < range.count; ++row) {
      queries.set_keys(row, sees_all ? walk.first_key : range.first_key(arguments, row),
                       sees_all ? walk.end_key : range.end_key(arguments, row));
      rows[row] = range.locate(arguments, arguments.queries, row, arguments.cache.key_size);
    }
    queries.set_queries(rows, float(arguments.scale), float(arguments.cap));
  }

  // `prepare(stripe)` runs before each stripe is read.
  Accumulator merged(const KeyWalk& walk, int64_t rows, auto prepare) {
    const int64_t size = walk.cache->padded_value_size();
    Accumulator total(accumulators[0], rows, size), stripe(accumulators[1], rows, size);
    prepare(walk.first_stripe);
    queries.accumulate(walk.first_stripe, total);
    for (int number = walk.first_stripe + 1; number < walk.end_stripe; ++number) {
      if (!walk.has_keys(walk.first_block(number))) continue;
      prepare(number);
      queries.accumulate(number, stripe);
      total.merge(stripe);
    }
    return total;
  }
};

template <class Format>
void attend_tile(const Arguments& arguments, const Tile& tile, const KeyWalk* following,
                 const Worker& worker) {
  static_assert(sizeof(Workspace<Format>) <= kWorkspaceBytes);
  const auto& [range, walk, split] = tile;
  if (split >= 0 && !walk.has_keys(walk.first_block(walk.first_stripe))) {
    return stripe_accumulator(arguments, split, walk.first_stripe, range.count).clear();
  }
  auto* work = new (worker.workspace) Workspace<Format>(arguments, range, walk, following, false);
  if (split < 0) return range.write(arguments, work->merged(walk, range.count, [](int) {}));
  Accumulator stripe = stripe_accumulator(arguments, split, walk.first_stripe, range.count);
  work->queries.accumulate(walk.first_stripe, stripe);
}

// For some rows of one token.
void choose_keys(const Arguments& arguments, const RowRange& range, ChosenKeys& chosen) {
  const int64_t first = range.first_key(arguments, 0), end = range.end_key(arguments, 0);
  const int64_t size = arguments.group_keys;
  const int32_t* words = arguments.selected.data;
  if (words)
    words = arguments.selected[range.token(arguments, 0)] + range.head * arguments.head_words;
  if (arguments.pooled.rows.data) {
    chosen.add_keys(first, end);
    return each_set_bit(words, end / size, [&](int64_t group) { chosen.add_pooled(group); });
  }
  each_set_bit(words, divide_up(end, size), [&](int64_t group) {
    chosen.add_keys(std::max(group * size, first), std::min((group + 1) * size, end));
  });
}

template <class Format>
void attend_chosen(const Arguments& arguments, const Tile& tile, const Worker& worker) {
  const auto& [all, source, split] = tile;
  const auto stripe = [&] {
    return stripe_accumulator(arguments, tile.split, tile.walk.first_stripe, tile.range.count);
  };
  if (split >= 0) stripe().clear();
  std::byte* memory = arguments.scratch + chosen_offset(arguments, worker.threads, worker.index);
  for (int64_t first = all.first, end; first < all.first + all.count; first = end) {
    end = std::min(round_up(first + 1, arguments.group()), all.first + all.count);
    const RowRange range{all.sequence, all.head, first, end - first};
    ChosenKeys chosen(arguments.cache, arguments.most_keys, memory);
    choose_keys(arguments, range, chosen);
    const KeyWalk walk = chosen.walk(source.first_stripe, source.end_stripe);
    if (!walk.has_keys(walk.first_block(walk.first_stripe))) continue;
    auto* work = new (worker.workspace) Workspace<Format>(arguments, range, walk, nullptr, true);
    const Accumulator total = work->merged(walk, range.count, [&](int number) {
      const int64_t table_row = arguments.table_rows[range.sequence];
      chosen.gather<Format>(number, tile.walk, arguments.pooled, table_row);
    });
    if (split < 0) range.write(arguments, total);
    for (int64_t row = 0; split >= 0 && row < range.count; ++row) {
      stripe().copy_row(first + row, total, row);
    }
  }
}

void attend(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  with_cache_format(arguments.cache.format, [&]<class Format>(Format) {
    Tile next = tile_at(arguments, begin);
    for (int64_t index = begin + 1; index <= end; ++index) {
      const Tile tile = next;
      if (index < end) next = tile_at(arguments, index);
      if (arguments.most_keys && tile.walk.end_key > arguments.dense_keys) {
        attend_chosen<Format>(arguments, tile, worker);
      } else {
        attend_tile<Format>(arguments, tile, index < end ? &next.walk : nullptr, worker);
      }
    }
  });
}

Tiles count_splits(const Arguments& arguments, int) {
  return {plans(arguments)[arguments.sequences.count()].first_split};
}

void merge_stripes(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  for (int64_t split = begin; split < end; ++split) {
    const int64_t sequence = owner(arguments, &SequencePlan::first_split, split);
    const RowRange range{sequence, split - plans(arguments)[sequence].first_split, 0,
                         arguments.rows(sequence)};
    Accumulator total = stripe_accumulator(arguments, split, 0, range.count);
    for (int stripe = 1; stripe < kStripes; ++stripe) {
      total.merge(stripe_accumulator(arguments, split, stripe, range.count));
    }
    range.write(arguments, total);
  }
}

}  // namespace

extern constinit const Kernel kPagedAttention{
    "paged_attention",
    &kFieldType<Arguments>,
    {kStage<Arguments, plan_tiles, attend>, kStage<Arguments, count_splits, merge_stripes>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
