// Normalises and rotates query and key heads, outputs the queries, and writes the keys and values
// to each row's slot of the cache. Any of these steps may be left out.
#include "kernels/attention/kv_cache.h"
#include "kernels/attention/rotary.h"
#include "kernels/rows/rms_norm.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> queries;
  Rows<const float> keys;
  Rows<const float> values;  // Null for a latent cache.
  const float* query_norm;
  const float* key_norm;
  double epsilon;
  Rows<const float> angles;
  int64_t rotary_size;  // A head's first dimensions, which turn.
  int64_t interleaved;  // Whether dimension 2i turns with 2i + 1.
  int64_t query_heads;
  int64_t head_size;
  const int32_t* slots;  // A negative slot is padding.
  KvCache cache;
  Rows<float> output;
  RITORNO_FIELDS(rows, queries, keys, values, query_norm, key_norm, epsilon, angles, rotary_size,
                 interleaved, query_heads, head_size, slots, cache, output)
};

void rotate_head(const Arguments& arguments, int64_t row, const float* head, const float* norm,
                 float* output) {
  const int64_t size = arguments.head_size, turned = arguments.rotary_size;
  if (norm) {
    rms_normalize(head, norm, output, size, float(arguments.epsilon));
    head = output;
  } else {
    std::copy(head + turned, head + size, output + turned);
  }
  float halves[kMaxHeadSize];
  if (arguments.interleaved) {
    // Queries and keys are reordered alike, which leaves their products as they were.
    for (int64_t at = 0; at < turned; ++at) halves[at % 2 * turned / 2 + at / 2] = head[at];
    head = halves;
  }
  rotate(head, arguments.angles[row], turned, output);
}

// Part `part` of `parts` of a row's query heads, and of its KV heads.
void run_part(const Arguments& arguments, int64_t row, int64_t part, int64_t parts) {
  const KvCache cache = arguments.cache;
  const int64_t size = arguments.head_size, query_heads = arguments.query_heads;
  for (int64_t head = query_heads * part / parts; head < query_heads * (part + 1) / parts; ++head) {
    rotate_head(arguments, row, arguments.queries[row] + head * size, arguments.query_norm,
                arguments.output[row] + head * size);
  }
  if (!arguments.slots || arguments.slots[row] < 0) return;
  for (int64_t head = cache.heads * part / parts; head < cache.heads * (part + 1) / parts; ++head) {
    float key[kMaxHeadSize];
    rotate_head(arguments, row, arguments.keys[row] + head * size, arguments.key_norm, key);
    const float* value =
        cache.is_latent ? nullptr : arguments.values[row] + head * cache.value_size;
    with_cache_format(cache.format, [&]<class Format>(Format) {
      write_head<Format>(cache, arguments.slots[row], head, key, value);
    });
  }
}

void run_row(const Arguments& arguments, int64_t row, const Worker&) {
  run_part(arguments, row, 0, 1);
}

using WholeRows = EachRow<Arguments, run_row>;

// A head's page is cold, and takes a microsecond or so to write. So a few rows are shared out by
// their heads, to as many threads as are free.
int64_t parts_of_a_row(const Arguments& arguments, int threads) {
  if (!arguments.slots) return 1;
  return std::clamp<int64_t>(threads / std::max<int64_t>(arguments.rows.count(), 1), 1,
                             arguments.cache.heads);
}

Tiles open(const Arguments& arguments, int threads) {
  const int64_t parts = parts_of_a_row(arguments, threads);
  return parts > 1 ? Tiles{arguments.rows.count() * parts} : WholeRows::open(arguments, threads);
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  const int64_t parts = parts_of_a_row(arguments, worker.threads);
  if (parts == 1) return WholeRows::run(arguments, begin, end, worker);
  for (int64_t tile = begin; tile < end; ++tile) {
    run_part(arguments, tile / parts, tile % parts, parts);
  }
}

}  // namespace

extern constinit const Kernel kRopeAndCache{
    "rope_and_cache", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
