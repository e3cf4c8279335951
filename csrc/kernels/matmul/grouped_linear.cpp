// Multiplies each row by the weight of each expert that it chose. No other weight is read. A
// negative choice is another rank's expert, and its output is left as it was.
//
// A pair is one choice of one row, numbered row * top_k + choice, and the output has a row for
// each. The pairs are sorted by expert, and each expert's are one Product.
// Layout of scratch: an ExpertPlan for each expert and one more, the sorted pairs, their inputs.
// Reduction order: see product.h.
#include "kernels/matmul/product.h"
#include "kernels/matmul/routing.h"

namespace ritorno::RITORNO_ISA {
namespace {

// Running totals, so an expert's own counts are the next plan's less its own.
struct ExpertPlan {
  int64_t first_pair;
  int64_t first_row_tile;
  int64_t first_tile;
};

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  int64_t choice_stride;  // Between the inputs of a row's experts; 0 if they share one.
  Routing routing;
  PackedMatrix first_weight;
  int64_t experts;
  int64_t expert_bytes;
  Epilogue epilogue;  // Each expert has its own bias, and they lie side by side.
  std::byte* scratch;
  RITORNO_FIELDS(rows, input, choice_stride, routing, first_weight, experts, expert_bytes, epilogue,
                 scratch)

  int64_t most_pairs() const { return rows.capacity * routing.top_k; }
  int64_t plan_bytes() const { return (experts + 1) * sizeof(ExpertPlan); }
  int64_t index_bytes() const {
    return round_up(plan_bytes() + most_pairs() * sizeof(int32_t), 64);
  }
  ExpertPlan* plans() const { return reinterpret_cast<ExpertPlan*>(scratch); }
  int32_t* sorted_pairs() const { return reinterpret_cast<int32_t*>(scratch + plan_bytes()); }

  Product product(int64_t expert) const {
    const int64_t first = plans()[expert].first_pair;
    PackedMatrix weight = first_weight;
    weight.data = static_cast<std::byte*>(weight.data) + expert * expert_bytes;
    Epilogue own = epilogue;
    if (own.bias.data) own.bias.data += expert * weight.columns * (1 + weight.gated);
    return {plans()[expert + 1].first_pair - first, weight,
            scratch + index_bytes() + first * left_row_bytes(weight), own, sorted_pairs() + first};
  }
};

int64_t scratch_bytes(const Arguments& arguments, int) {
  return arguments.index_bytes() + arguments.most_pairs() * left_row_bytes(arguments.first_weight);
}

Tiles sort_pairs(const Arguments& arguments, int threads) {
  const Routing routing = arguments.routing;
  const int64_t rows = arguments.rows.count(), experts = arguments.experts;
  ExpertPlan* plans = arguments.plans();
  std::fill_n(plans, experts + 1, ExpertPlan{});
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t choice = 0; choice < routing.top_k; ++choice) {
      if (const int32_t expert = routing.expert(row, choice); expert >= 0)
        ++plans[expert].first_pair;
    }
  }
  // Each count becomes the end of its expert's pairs, which placing them winds back to the start.
  for (int64_t expert = 0; expert < experts; ++expert) {
    plans[expert + 1].first_pair += plans[expert].first_pair;
  }
  for (int64_t row = rows - 1; row >= 0; --row) {
    for (int64_t choice = 0; choice < routing.top_k; ++choice) {
      const int32_t expert = routing.expert(row, choice);
      if (expert < 0) continue;
      arguments.sorted_pairs()[--plans[expert].first_pair] = row * routing.top_k + choice;
    }
  }
  for (int64_t expert = 0; expert < experts; ++expert) {
    ExpertPlan &plan = plans[expert], &next = plans[expert + 1];
    next.first_row_tile = plan.first_row_tile;
    next.first_tile = plan.first_tile;
    if (next.first_pair == plan.first_pair) continue;
    const Product product = arguments.product(expert);
    next.first_row_tile += product.row_tiles().count;
    next.first_tile += product.tile_count(threads);
  }
  return {plans[experts].first_row_tile, true};
}

// Cuts the items [begin, end) of a running total by expert, and numbers them within each.
template <class Function>
void for_each_expert(const Arguments& arguments, int64_t ExpertPlan::* field, int64_t begin,
                     int64_t end, Function function) {
  const ExpertPlan* plans = arguments.plans();
  while (begin < end) {
    const int64_t expert = owner_of(plans, arguments.experts, field, begin);
    const int64_t first = plans[expert].*field, stop = std::min(end, plans[expert + 1].*field);
    function(arguments.product(expert), begin - first, stop - first);
    begin = stop;
  }
}

void pack_inputs(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  const uint32_t top_k = arguments.routing.top_k;
  for_each_expert(arguments, &ExpertPlan::first_row_tile, begin, end,
                  [&](const Product& product, int64_t first, int64_t stop) {
                    product.pack(first, stop, [&](int64_t row) {
                      const uint32_t pair = product.output_rows[row];
                      return arguments.input[pair / top_k] + pair % top_k * arguments.choice_stride;
                    });
                  });
}

Tiles open_products(const Arguments& arguments, int) {
  return {arguments.plans()[arguments.experts].first_tile, true};
}

void multiply(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  for_each_expert(arguments, &ExpertPlan::first_tile, begin, end,
                  [&](const Product& product, int64_t first, int64_t stop) {
                    product.multiply(first, stop, worker);
                  });
}

}  // namespace

extern constinit const Kernel kGroupedLinear{
    "grouped_linear",
    &kFieldType<Arguments>,
    {kStage<Arguments, sort_pairs, pack_inputs>, kStage<Arguments, open_products, multiply>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
