// Takes rows of [query heads, key heads, value heads]. Normalises (if asked) and rotates queries
// and keys, returns the queries, and writes keys and values to each row's slot of the cache.
#include "kernels/kv_cache.h"
#include "kernels/rms_norm.h"
#include "kernels/rotary.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> projected;
  Rows<const float> angles;  // Null for no rotation.
  int64_t interleaved;       // Whether dimension 2i turns with 2i + 1.
  const int32_t* slots;      // A negative slot is padding.
  const float* query_norm;
  const float* key_norm;
  double epsilon;
  int64_t query_heads;
  KvCache cache;
  Rows<float> queries;
};

void rotate_head(const Arguments& arguments, int64_t row, const float* head, const float* norm,
                 float* output) {
  const int64_t size = arguments.cache.head_size;
  if (norm) {
    rms_normalize(head, norm, output, size, float(arguments.epsilon));
    head = output;
  }
  float halves[kMaxHeadSize];
  if (arguments.interleaved) {
    // Queries and keys are reordered alike, which leaves their products as they were.
    for (int64_t at = 0; at < size; ++at) halves[at % 2 * size / 2 + at / 2] = head[at];
    head = halves;
  }
  rotate(head, arguments.angles[row], size, output);
}

template <class Format>
void write_head(const KvCache& cache, int64_t slot, int64_t head, const float* key,
                const float* value) {
  using Stored = typename Format::Stored;
  Stored* keys = cache.page<Stored>(slot / cache.block_size, head, slot % cache.block_size);
  Stored* values = keys + cache.half_page_elements();
  const int token = slot % kPageTokens;
  for (int at = 0; at < cache.padded_size(); at += kLanes) {
    Stored key_lanes[kLanes], value_lanes[kLanes];
    Format::encode(key_lanes, load_first(key + at, cache.head_size - at));
    Format::encode(value_lanes, load_first(value + at, cache.head_size - at));
    Stored* key_cells = keys + cache.key_index<Format>(token, at);
    Stored* value_cell = values + KvCache::value_index<Format>(token, at);
    for (int lane = 0; lane < kLanes; ++lane) {
      key_cells[lane / 2 * kCell + Format::place(lane % 2, 0)] = key_lanes[lane];
      value_cell[Format::place(0, lane)] = value_lanes[lane];
    }
  }
}

void run_row(const Arguments& arguments, int64_t row, const Worker&) {
  const KvCache cache = arguments.cache;
  const int64_t size = cache.head_size, slot = arguments.slots[row];
  const float* queries = arguments.projected[row];
  const float* keys = queries + arguments.query_heads * size;
  const float* values = keys + cache.heads * size;
  for (int64_t head = 0; head < arguments.query_heads; ++head) {
    rotate_head(arguments, row, queries + head * size, arguments.query_norm,
                arguments.queries[row] + head * size);
  }
  if (slot < 0) return;
  for (int64_t head = 0; head < cache.heads; ++head) {
    float key[kMaxHeadSize];
    rotate_head(arguments, row, keys + head * size, arguments.key_norm, key);
    with_format(cache.format, [&]<class Format>(Format) {
      write_head<Format>(cache, slot, head, key, values + head * size);
    });
  }
}

}  // namespace

extern const Kernel kRopeAndCache{
    "rope_and_cache", sizeof(Arguments), {EachRow<Arguments, run_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
