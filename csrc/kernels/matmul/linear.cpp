// output = the epilogue of input x weight. Stage one packs the input into scratch; see product.h.
#include "kernels/matmul/product.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  PackedMatrix weight;
  Epilogue epilogue;
  void* scratch;
  RITORNO_FIELDS(rows, input, weight, epilogue, scratch)

  Product product() const { return {rows.count(), weight, scratch, epilogue}; }
};

int64_t scratch_bytes(const Arguments& arguments, int) {
  return arguments.rows.capacity * left_row_bytes(arguments.weight);
}

Tiles open_packing(const Arguments& arguments, int) {
  return {arguments.product().row_tiles().count, true};
}

void pack_input(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  arguments.product().pack(begin, end,
                           [input = arguments.input](int64_t row) { return input[row]; });
}

Tiles open_product(const Arguments& arguments, int threads) {
  return {arguments.product().tile_count(threads), true};
}

void multiply(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  arguments.product().multiply(begin, end, worker);
}

}  // namespace

extern constinit const Kernel kLinear{
    "linear",
    &kFieldType<Arguments>,
    {kStage<Arguments, open_packing, pack_input>, kStage<Arguments, open_product, multiply>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
