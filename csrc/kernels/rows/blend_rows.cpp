// output[row] = a weighted sum of some rows of a table. Reduction order: as they are listed.
#include "kernels/matmul/routing.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Routing shares;
  const float* table;
  Rows<float> output;
  int64_t width;
  RITORNO_FIELDS(rows, shares, table, output, width)
};

void blend_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t width = arguments.width;
  float* sums = arguments.output[row];
  std::fill_n(sums, width, 0.0f);
  for (int64_t share = 0; share < arguments.shares.top_k; ++share) {
    const float weight = arguments.shares.weight(row, share);
    const float* values = arguments.table + arguments.shares.expert(row, share) * width;
    for (int64_t at = 0; weight && at < width; at += kLanes) {
      const Floats own = load_first(values + at, width - at),
                   sum = load_first(sums + at, width - at);
      store_first(sums + at, multiply_add(own, broadcast(weight), sum), width - at);
    }
  }
}

}  // namespace

extern constinit const Kernel kBlendRows{
    "blend_rows", &kFieldType<Arguments>, {EachRow<Arguments, blend_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
