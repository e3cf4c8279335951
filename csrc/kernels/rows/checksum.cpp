// A checksum of each row of 32-bit words, by which the self-check notices a stray write.
// Fletcher's two running sums in each lane, so a change to any one word changes the result.
#include "kernels/views.h"
#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  int64_t row_count;
  int64_t row_words;
  const void* rows;
  uint64_t* checksums;
  RITORNO_FIELDS(row_count, row_words, rows, checksums)
};

Tiles open(const Arguments& arguments, int) { return {arguments.row_count, true}; }

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  const int64_t words = arguments.row_words;
  // They are loaded as floats, but only their bits are used.
  const Rows<const float> rows{static_cast<const float*>(arguments.rows), words};
  for (int64_t row = begin; row < end; ++row) {
    Words sums{}, sums_of_sums{};
    for (int64_t at = 0; at < words; at += kLanes) {
      sums += Words(load_first(rows[row] + at, words - at));
      sums_of_sums += sums;
    }
    uint64_t checksum = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      checksum = (checksum + (uint64_t{sums_of_sums[lane]} << 32 | sums[lane])) * kOddMultiplier;
    }
    arguments.checksums[row] = checksum;
  }
}

}  // namespace

extern constinit const Kernel kChecksum{
    "checksum", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
