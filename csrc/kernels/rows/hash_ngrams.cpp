// For each head, the row of a table that the last few tokens up to a position hash to. The heads of
// 2-grams come first. An n-gram stops at a separator or at the sequence's start, and is filled up
// with the separator.
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const int32_t> history;
  const int32_t* table_rows;
  const int32_t* positions;
  const void* constants;  // In 64 bits: the multipliers, then each head's first row and its rows.
  int64_t longest;
  int64_t heads_per_length;
  int64_t separator;
  Rows<int32_t> output;
  RITORNO_FIELDS(rows, history, table_rows, positions, constants, longest, heads_per_length,
                 separator, output)
};

void hash_row(const Arguments& arguments, int64_t row, const Worker&) {
  const auto* multipliers = static_cast<const uint64_t*>(arguments.constants);
  const uint64_t* head = multipliers + arguments.longest;
  const int32_t* tokens = arguments.history[arguments.table_rows[row]];
  const int32_t position = arguments.positions[row];
  int32_t* output = arguments.output[row];
  uint64_t hash = tokens[position] * multipliers[0];
  bool has_ended = false;
  for (int64_t back = 1; back < arguments.longest; ++back) {
    has_ended = has_ended || back > position || tokens[position - back] == arguments.separator;
    hash ^= (has_ended ? arguments.separator : tokens[position - back]) * multipliers[back];
    for (int64_t own = 0; own < arguments.heads_per_length; ++own, head += 2) {
      *output++ = int32_t(head[0] + hash % head[1]);
    }
  }
}

}  // namespace

extern constinit const Kernel kHashNgrams{
    "hash_ngrams", &kFieldType<Arguments>, {EachRow<Arguments, hash_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
