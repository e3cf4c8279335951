// output[row] = the pieces of the row that the channel's ranks hold. A rank that only sends has no
// output, and one that only receives has no input. If the channel is broken the output is zeros,
// which any later launch can read safely.
#include <cstring>

#include "kernels/ranks/split.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Channel* channel;
  const int64_t* split_table;
  Rows<const Word> input;
  Rows<Word> output;
  int64_t width;
  RITORNO_FIELDS(rows, channel, split_table, input, output, width)

  Split split() const { return {split_table, channel->size()}; }
  Word* message_row(int rank, int64_t row) const {
    return reinterpret_cast<Word*>(channel->message(rank)) + row * split().counts()[rank];
  }
};

void write_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int rank = arguments.channel->rank();
  std::memcpy(arguments.message_row(rank, row), arguments.input[row],
              arguments.split().counts()[rank] * sizeof(Word));
}

void read_row(const Arguments& arguments, int64_t row, const Worker&) {
  Word* const output = arguments.output[row];
  if (arguments.channel->is_broken()) {
    std::memset(output, 0, arguments.width * sizeof(Word));
    return;
  }
  for (const Piece& piece : arguments.split().pieces()) {
    std::memcpy(output + piece.start, arguments.message_row(piece.rank, row) + piece.start_in_rank,
                piece.length * sizeof(Word));
  }
}

using Writing = EachRow<Arguments, write_row>;
using Reading = EachRow<Arguments, read_row>;

Tiles begin(const Arguments& arguments, int threads) {
  if (!arguments.rows.count()) return {0};
  arguments.channel->begin(arguments.split().counts(), arguments.rows.count() * sizeof(Word));
  const bool writes = arguments.input.data && !arguments.channel->is_broken();
  return writes ? Writing::open(arguments, threads) : Tiles{0};
}

Tiles exchange(const Arguments& arguments, int threads) {
  if (arguments.rows.count()) arguments.channel->exchange();
  return arguments.output.data ? Reading::open(arguments, threads) : Tiles{0};
}

}  // namespace

extern constinit const Kernel kAllGather{
    "all_gather",
    &kFieldType<Arguments>,
    {kStage<Arguments, begin, Writing::run>, kStage<Arguments, exchange, Reading::run>}};

}  // namespace ritorno::RITORNO_ISA
