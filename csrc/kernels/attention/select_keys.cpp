// Picks what each token of a sparse layer attends to, the earliest winning a tie. That is either
// groups of keys, which score the weighted sum over heads of relu(query x their pooled key), or for
// each head, blocks of keys, which score their best product.
//
// Layout: a row of the output has a bit for each group, or for each head's blocks in turn. A slot
// of scratch has two floats for each of those bits. It is a worker's, unless there are fewer rows
// than workers: then it is a row's, all the workers score it, and stage two picks.
// Reduction order: see dot.h, and then over the heads in order; with many heads, along the
// dimensions, then over the heads lane by lane, and across the lanes.
#include <functional>

#include "kernels/attention/pooled_keys.h"
#include "kernels/rows/dot.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> queries;
  int64_t heads;
  Rows<const float> head_weights;  // With none, each is 1.
  PooledKeys pooled;
  int64_t key_size;
  const int32_t* table_rows;
  const int32_t* positions;
  int64_t most;
  int64_t skipped;       // The first groups, which have no keys.
  int64_t block_keys;    // If it is not 0, blocks are picked.
  int64_t local_blocks;  // The last so many always are.
  Rows<int32_t> output;
  float* scratch;
  RITORNO_FIELDS(rows, queries, heads, head_weights, pooled, key_size, table_rows, positions, most,
                 skipped, block_keys, local_blocks, output, scratch)

  int64_t slot_floats() const { return 2 * 32 * output.stride; }
  int64_t sets() const { return block_keys ? heads : 1; }
  int64_t set_words() const { return output.stride / sets(); }
  int64_t keys(int64_t row) const { return positions[row] + 1; }
  int64_t candidates(int64_t row) const {
    return block_keys ? divide_up(keys(row), block_keys) : keys(row) / pooled.group_keys;
  }
  bool must_choose(int64_t row) const { return candidates(row) - skipped > most; }
  const float* key(int64_t row, int64_t group) const {
    return pooled.of_group(table_rows[row], group);
  }
  float weight(int64_t row, int64_t head) const {
    return head_weights.data ? head_weights[row][head] : 1;
  }
  float* scores(int64_t slot, int64_t set) const {
    return scratch + slot * slot_floats() + set * 2 * 32 * set_words();
  }
};

constexpr int64_t kPartsPerThread = 4;

int64_t scratch_bytes(const Arguments& arguments, int threads) {
  return threads * arguments.slot_floats() * sizeof(float);
}

// Calls `visit(head, product)` in the order of the heads.
void each_product(const Arguments& arguments, int64_t row, const float* key, auto visit) {
  const int64_t size = arguments.key_size;
  const float* queries = arguments.queries[row];
  int64_t head = 0;
  while (head + 4 <= arguments.heads) {
    for (const float product : dots<4>(queries + head * size, key, size)) visit(head++, product);
  }
  for (; head < arguments.heads; ++head) visit(head, dots<1>(queries + head * size, key, size)[0]);
}

// The heads lie across the lanes, so no product needs a sum across them.
void score_by_lanes(const Arguments& arguments, int64_t row, int64_t begin, int64_t end,
                    float* scores, const Worker& worker) {
  constexpr int kHeads = 2 * kLanes, kKeys = std::min(kAccumulators / 2, 8);
  const int64_t size = arguments.key_size, heads = round_up(arguments.heads, kHeads);
  float* weights = reinterpret_cast<float*>(worker.workspace);
  float* queries = weights + heads;  // [run of heads][dimension][head]
  std::fill_n(weights, heads * (1 + size), 0.0f);
  for (int64_t head = 0; head < arguments.heads; ++head) {
    weights[head] = arguments.weight(row, head);
    float* own = queries + head / kHeads * kHeads * size + head % kHeads;
    for (int64_t at = 0; at < size; ++at)
      own[at * kHeads] = arguments.queries[row][head * size + at];
  }
  for (int64_t group = begin; group < end; group += kKeys) {
    const float* keys[kKeys];
    for (int one = 0; one < kKeys; ++one) {
      keys[one] = arguments.key(row, std::min(group + one, end - 1));
    }
    Floats totals[kKeys] = {};
    for (int64_t head = 0; head < heads; head += kHeads) {
      Floats sums[kKeys][2] = {};
      const float* own = queries + head * size;
      for (int64_t at = 0; at < size; ++at, own += kHeads) {
        const Floats low = load(own), high = load(own + kLanes);
#pragma GCC unroll 8
        for (int one = 0; one < kKeys; ++one) {
          const Floats value = broadcast(keys[one][at]);
          add_product(sums[one][0], value, low);
          add_product(sums[one][1], value, high);
        }
      }
#pragma GCC unroll 16
      for (int at = 0; at < 2 * kKeys; ++at) {
        const Floats sum = sums[at / 2][at % 2];
        totals[at / 2] += (sum > 0 ? sum : Floats{}) * load(weights + head + at % 2 * kLanes);
      }
    }
    for (int one = 0; one < kKeys && group + one < end; ++one) {
      scores[group + one] = sum_lanes(totals[one]);
    }
  }
}

void score_block(const Arguments& arguments, int64_t row, int64_t slot, int64_t block) {
  const bool is_local = arguments.candidates(row) - block <= arguments.local_blocks;
  float* best = arguments.scores(slot, 0) + block;
  const int64_t stride = 2 * 32 * arguments.set_words();
  for (int64_t head = 0; head < arguments.heads; ++head) {
    best[head * stride] = is_local ? kInfinity : -kInfinity;
  }
  const int64_t end = std::min((block + 1) * arguments.block_keys, arguments.keys(row));
  for (int64_t key = block * arguments.block_keys; key < end && !is_local; ++key) {
    each_product(arguments, row, arguments.key(row, key), [&](int64_t head, float product) {
      best[head * stride] = std::max(best[head * stride], product);
    });
  }
}

void score(const Arguments& arguments, int64_t row, int64_t slot, int64_t part, int64_t parts,
           const Worker& worker) {
  if (!arguments.must_choose(row)) return;
  const int64_t count = arguments.candidates(row) - arguments.skipped;
  const int64_t begin = arguments.skipped + count * part / parts;
  const int64_t end = arguments.skipped + count * (part + 1) / parts;
  float* scores = arguments.scores(slot, 0);
  if (arguments.block_keys) {
    for (int64_t block = begin; block < end; ++block) score_block(arguments, row, slot, block);
  } else if (arguments.heads >= 2 * kLanes) {
    score_by_lanes(arguments, row, begin, end, scores, worker);
  } else {
    for (int64_t group = begin; group < end; ++group) {
      float sum = 0;
      each_product(arguments, row, arguments.key(row, group), [&](int64_t head, float product) {
        sum += (product > 0 ? product : 0) * arguments.weight(row, head);
      });
      scores[group] = sum;
    }
  }
}

void pick(const Arguments& arguments, int64_t row, int64_t slot, int64_t set) {
  auto* words = reinterpret_cast<uint32_t*>(arguments.output[row]) + set * arguments.set_words();
  const auto take = [&](int64_t number) { words[number / 32] |= 1u << number % 32; };
  const int64_t first = arguments.skipped, end = arguments.candidates(row);
  std::fill_n(words, arguments.set_words(), 0);
  if (arguments.keys(row) % arguments.pooled.group_keys) take(end);
  if (!arguments.must_choose(row)) {
    for (int64_t number = first; number < end; ++number) take(number);
    return;
  }
  float *scores = arguments.scores(slot, set), *ranked = scores + end;
  for (int64_t number = first; number < end; ++number) {  // A NaN could not be ranked.
    ranked[number - first] = scores[number] = scores[number] == scores[number] ? scores[number] : 0;
  }
  float* last = ranked + arguments.most - 1;
  std::nth_element(ranked, last, ranked + end - first, std::greater());
  int64_t ties = std::count(ranked, last + 1, *last);
  for (int64_t number = first; number < end; ++number) {
    if (scores[number] > *last || (scores[number] == *last && ties-- > 0)) take(number);
  }
}

bool shares_rows(const Arguments& arguments, int threads) {
  return arguments.rows.count() < threads;
}

Tiles open_scores(const Arguments& arguments, int threads) {
  if (!shares_rows(arguments, threads)) return {arguments.rows.count()};
  return {arguments.rows.count() * kPartsPerThread * threads};
}

void run_scores(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  const int64_t parts = kPartsPerThread * worker.threads;
  for (int64_t tile = begin; tile < end; ++tile) {
    if (shares_rows(arguments, worker.threads)) {
      score(arguments, tile / parts, tile / parts, tile % parts, parts, worker);
      continue;
    }
    score(arguments, tile, worker.index, 0, 1, worker);
    for (int64_t set = 0; set < arguments.sets(); ++set) pick(arguments, tile, worker.index, set);
  }
}

Tiles open_picks(const Arguments& arguments, int threads) {
  return {shares_rows(arguments, threads) ? arguments.rows.count() * arguments.sets() : 0};
}

void run_picks(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  const int64_t sets = arguments.sets();
  for (int64_t tile = begin; tile < end; ++tile)
    pick(arguments, tile / sets, tile / sets, tile % sets);
}

}  // namespace

extern constinit const Kernel kSelectKeys{
    "select_keys",
    &kFieldType<Arguments>,
    {kStage<Arguments, open_scores, run_scores>, kStage<Arguments, open_picks, run_picks>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
