// Touches the pages of a new matrix, each panel's from the NUMA node that will multiply by it.
// Linux gives a page to the node that writes to it first.
#include "kernels/formats/packed_matrix.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  PackedMatrix matrix;
  RITORNO_FIELDS(matrix)
};

constexpr int64_t kPageBytes = 4096;

// The tiles are those of a product with few rows, so the nodes' shares are too.
Tiles open(const Arguments& arguments, int) { return {arguments.matrix.panels(), true, true}; }

void touch(std::byte* begin, std::byte* end) {
  for (std::byte* at = begin; at < end; at += kPageBytes) *at = std::byte{0};
}

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  with_weight_format(arguments.matrix.format, [&]<class Format>(Format) {
    const Layout<Format> layout(arguments.matrix);
    for (int plane = 0; plane < Format::kPlaneCount; ++plane) {
      touch(layout.step(begin, 0, plane), layout.step(end, 0, plane));
    }
    touch(layout.template side<std::byte>(begin), layout.template side<std::byte>(end));
  });
}

}  // namespace

extern constinit const Kernel kPlace{
    "place", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
