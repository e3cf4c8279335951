// Attention over each row's last few rows, with a key for each distance and softly capped scores.
// Reduction order: see dot.h, and then the nearest row first. One thread handles a whole row.
#include <cmath>

#include "kernels/attention/kv_cache.h"
#include "kernels/rows/activations.h"
#include "kernels/rows/dot.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

constexpr int kMaxRecentRows = 64;  // MAX_RECENT_ROWS in ir/ops/recent_attention.py.

struct Arguments {
  LiveRows rows;
  Rows<const float> queries;
  Rows<const float> keys;
  Rows<const float> values;
  const int32_t* places;  // How many rows before each it may see at all.
  Rows<const float> distance_keys;
  int64_t reach;
  const float* query_gates;
  int64_t head_size;
  double cap;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, queries, keys, values, places, distance_keys, reach, query_gates, head_size,
                 cap, output, width)
};

void attend_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t size = arguments.head_size;
  const int64_t seen = std::min<int64_t>(arguments.reach, arguments.places[row] + 1);
  const float cap = arguments.cap;
  for (int64_t first = 0; first < arguments.width; first += size) {
    float query[kMaxHeadSize], shares[kMaxRecentRows], peak = -kInfinity, total = 0;
    for (int64_t at = 0; at < size; at += kLanes) {
      const Floats gates = softplus(load_first(arguments.query_gates + at, size - at));
      store(query + at, load_first(arguments.queries[row] + first + at, size - at) * gates);
    }
    for (int64_t behind = 0; behind < seen; ++behind) {
      const float score = dots<1>(arguments.keys[row - behind] + first, query, size)[0] +
                          dots<1>(arguments.distance_keys[behind] + first, query, size)[0];
      shares[behind] = std::tanh(score / cap) * cap;
      peak = std::max(peak, shares[behind]);
    }
    for (int64_t behind = 0; behind < seen; ++behind) {
      total += shares[behind] = std::exp(shares[behind] - peak);
    }
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats sums{};
      for (int64_t behind = 0; behind < seen; ++behind) {
        const Floats values = load_first(arguments.values[row - behind] + first + at, size - at);
        sums = multiply_add(values, broadcast(shares[behind]), sums);
      }
      store_first(arguments.output[row] + first + at, sums / total, size - at);
    }
  }
}

}  // namespace

extern constinit const Kernel kRecentAttention{
    "recent_attention", &kFieldType<Arguments>, {EachRow<Arguments, attend_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
