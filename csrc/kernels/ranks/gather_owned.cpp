// A row has a group of columns for each of its indices, and output takes each group from the rank
// that holds its index. A rank's message is only its own groups, in order.
// Layout of scratch: each group's Source, and then each rank's number of groups.
#include <cstring>

#include "kernels/ranks/split.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Source {
  int32_t rank, place_in_message;
};

struct Arguments {
  LiveRows rows;
  Channel* channel;
  int64_t ranks;
  const int64_t* split_table;
  Rows<const int32_t> indices;
  int64_t choices;
  Rows<const float> input;
  Rows<float> output;
  int64_t group_width;
  std::byte* scratch;
  RITORNO_FIELDS(rows, channel, ranks, split_table, indices, choices, input, output, group_width,
                 scratch)

  int64_t group_bytes() const { return group_width * sizeof(float); }
  Source* sources(int64_t row) const { return reinterpret_cast<Source*>(scratch) + row * choices; }
  int64_t* counts() const { return reinterpret_cast<int64_t*>(sources(rows.capacity)); }
  std::byte* group(Source source) const {
    return channel->message(source.rank) + source.place_in_message * group_bytes();
  }
};

int64_t scratch_bytes(const Arguments& arguments, int) {
  return arguments.rows.capacity * arguments.choices * sizeof(Source) +
         arguments.ranks * sizeof(int64_t);
}

void write_row(const Arguments& arguments, int64_t row, const Worker&) {
  for (int64_t choice = 0; choice < arguments.choices; ++choice) {
    const Source source = arguments.sources(row)[choice];
    if (source.rank != arguments.channel->rank()) continue;
    std::memcpy(arguments.group(source), arguments.input[row] + choice * arguments.group_width,
                arguments.group_bytes());
  }
}

void read_row(const Arguments& arguments, int64_t row, const Worker&) {
  for (int64_t choice = 0; choice < arguments.choices; ++choice) {
    float* const output = arguments.output[row] + choice * arguments.group_width;
    if (arguments.channel->is_broken()) {
      std::memset(output, 0, arguments.group_bytes());
    } else {
      std::memcpy(output, arguments.group(arguments.sources(row)[choice]), arguments.group_bytes());
    }
  }
}

using Writing = EachRow<Arguments, write_row>;
using Reading = EachRow<Arguments, read_row>;

Tiles begin(const Arguments& arguments, int threads) {
  const int64_t rows = arguments.rows.count();
  if (!rows) return {0};
  const Split split{arguments.split_table, int(arguments.ranks)};
  int64_t* const counts = arguments.counts();
  std::fill_n(counts, arguments.ranks, 0);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t choice = 0; choice < arguments.choices; ++choice) {
      const int32_t rank = split.supplier_of(arguments.indices[row][choice]);
      arguments.sources(row)[choice] = {rank, int32_t(counts[rank]++)};
    }
  }
  arguments.channel->begin(counts, arguments.group_bytes());
  return arguments.channel->is_broken() ? Tiles{0} : Writing::open(arguments, threads);
}

Tiles exchange(const Arguments& arguments, int threads) {
  if (arguments.rows.count()) arguments.channel->exchange();
  return Reading::open(arguments, threads);
}

}  // namespace

extern constinit const Kernel kGatherOwned{
    "gather_owned",
    &kFieldType<Arguments>,
    {kStage<Arguments, begin, Writing::run>, kStage<Arguments, exchange, Reading::run>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
