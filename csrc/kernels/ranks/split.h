// Which of a row's columns each rank holds. `Split.table` in ir/splits.py makes the table.
#pragma once

#include "channel.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {

// A float or an integer, which is only copied.
using Word = uint32_t;

struct Piece {
  int64_t rank, start_in_rank, start, length;
};

struct Split {
  const int64_t* table;
  int ranks;

  const int64_t* counts() const { return table; }
  // They cover the row once, in order.
  std::span<const Piece> pieces() const {
    return {reinterpret_cast<const Piece*>(table + ranks + 1), std::size_t(table[ranks])};
  }
  // A column past the last counts as the last.
  int64_t supplier_of(int64_t column) const {
    const auto all = pieces();
    return all[std::max<int64_t>(owner_of(all.data(), all.size(), &Piece::start, column), 0)].rank;
  }
};

}  // namespace ritorno::RITORNO_ISA
