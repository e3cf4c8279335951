// The PooledKeys of ir/buffers.py: a row for each group of tokens, beside its last token's block.
#pragma once

#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {

struct PooledKeys {
  Rows<const float> rows;
  int64_t group_keys;
  int64_t block_size;
  Rows<const int32_t> block_table;
  RITORNO_FIELDS(rows, group_keys, block_size, block_table)

  const float* of_group(int64_t table_row, int64_t group) const {
    const uint32_t keys = group_keys, size = block_size, last = (group + 1) * keys - 1;
    const int64_t block = block_table[table_row][last / size];
    return rows[block * ((size + keys - 1) / keys) + last % size / keys];
  }
};

}  // namespace ritorno::RITORNO_ISA
