// Picks the groups of keys that each token attends to: its best whole ones, the earliest winning a
// tie, and its own unfinished one. A group scores the sum over heads of relu(query x its pooled
// key).
//
// Layout: a row of the output has a bit for each group. A worker's part of scratch has two floats
// for each of those bits. Reduction order: see dot.h; then over the heads in order.
#include <functional>

#include "kernels/rows/dot.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> queries;
  int64_t heads;
  Rows<const float> pooled_keys;  // A row for each group of a block's slots.
  int64_t key_size;
  Rows<const int32_t> block_table;
  const int32_t* table_rows;
  const int32_t* positions;
  int64_t block_size;
  int64_t group_keys;
  int64_t most_groups;
  Rows<int32_t> output;
  float* scratch;
  RITORNO_FIELDS(rows, queries, heads, pooled_keys, key_size, block_table, table_rows, positions,
                 block_size, group_keys, most_groups, output, scratch)

  int64_t worker_floats() const { return 2 * 32 * output.stride; }
};

int64_t scratch_bytes(const Arguments& arguments, int threads) {
  return threads * arguments.worker_floats() * sizeof(float);
}

// It is never NaN, which could not be ranked.
float score(const Arguments& arguments, const float* queries, const float* key) {
  const int64_t size = arguments.key_size;
  float sum = 0;
  const auto add = [&](const auto& products) {
    for (const float product : products) sum += product > 0 ? product : 0;
  };
  int64_t head = 0;
  for (; head + 4 <= arguments.heads; head += 4) add(dots<4>(queries + head * size, key, size));
  for (; head < arguments.heads; ++head) add(dots<1>(queries + head * size, key, size));
  return sum;
}

void select_row(const Arguments& arguments, int64_t row, const Worker& worker) {
  const int64_t keys = arguments.positions[row] + 1, groups = keys / arguments.group_keys;
  auto* words = reinterpret_cast<uint32_t*>(arguments.output[row]);
  const auto pick = [&](int64_t group) { words[group / 32] |= 1u << group % 32; };
  std::fill_n(words, arguments.output.stride, 0);
  if (keys % arguments.group_keys) pick(groups);
  if (groups <= arguments.most_groups) {
    for (int64_t group = 0; group < groups; ++group) pick(group);
    return;
  }

  const int32_t* blocks = arguments.block_table[arguments.table_rows[row]];
  const int64_t per_block = arguments.block_size / arguments.group_keys;
  float* scores = arguments.scratch + worker.index * arguments.worker_floats();
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t place = blocks[group / per_block] * per_block + group % per_block;
    scores[group] = score(arguments, arguments.queries[row], arguments.pooled_keys[place]);
  }
  float* ranked = scores + groups;
  float* last = ranked + arguments.most_groups - 1;
  std::nth_element(ranked, last, std::copy_n(scores, groups, ranked), std::greater());
  int64_t ties = std::count(ranked, last + 1, *last);
  for (int64_t group = 0; group < groups; ++group) {
    if (scores[group] > *last || (scores[group] == *last && ties-- > 0)) pick(group);
  }
}

Tiles open(const Arguments& arguments, int) { return {arguments.rows.count()}; }

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  for (int64_t row = begin; row < end; ++row) select_row(arguments, row, worker);
}

}  // namespace

extern constinit const Kernel kSelectKeys{"select_keys",
                                          &kFieldType<Arguments>,
                                          {kStage<Arguments, open, run>},
                                          scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
