// The pieces that kernels' argument structs are made of. devices/cpu/binding.py fills them.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace ritorno::RITORNO_ISA {

constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

template <class T>
struct Rows {
  T* data;
  int64_t stride;
  RITORNO_FIELDS(data, stride)

  T* operator[](int64_t row) const { return data + row * stride; }
};

// A launch freezes a capacity; how many of its rows are live is read when it runs.
struct LiveRows {
  const int32_t* total;
  int64_t skipped;
  int64_t capacity;
  RITORNO_FIELDS(total, skipped, capacity)

  int64_t count() const { return std::clamp<int64_t>(*total - skipped, 0, capacity); }
};

// Of `count` plans that hold running totals, the one that owns item `index` of the total `field`.
template <class Plan>
int64_t owner_of(const Plan* plans, int64_t count, int64_t Plan::* field, int64_t index) {
  const auto starts_by_then = [&](const Plan& plan) { return plan.*field <= index; };
  return std::partition_point(plans, plans + count, starts_by_then) - plans - 1;
}

// A stage that calls `Row` for each live row of `arguments.rows`. A tile is enough rows to be worth
// handing to another thread, and fewer where there are many threads to feed.
template <class Arguments, void (*Row)(const Arguments&, int64_t, const Worker&)>
struct EachRow {
  static int64_t tile_rows(int threads) { return threads > 8 ? 2 : 8; }

  static Tiles open(const Arguments& arguments, int threads) {
    return {divide_up(arguments.rows.count(), tile_rows(threads)), true};
  }

  static void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
    const int64_t rows = tile_rows(worker.threads);
    const int64_t last = std::min(end * rows, arguments.rows.count());
    for (int64_t row = begin * rows; row < last; ++row) Row(arguments, row, worker);
  }

  static constexpr Stage stage = kStage<Arguments, open, run>;
};

}  // namespace ritorno::RITORNO_ISA
