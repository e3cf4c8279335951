// Picks each row's best experts, the lowest number winning a tie, and weighs them by a softmax, by
// a sigmoid each, or by their scores as they are.
// Reduction order: over all experts, lane by lane and then across; over the chosen, best first.
#include "kernels/matmul/routing.h"
#include "kernels/rows/activations.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> logits;
  int64_t experts;
  int64_t is_sigmoid;
  int64_t takes_weights;
  int64_t renormalize;        // Whether the chosen experts' weights are divided by their sum.
  double min_weight_sum;      // Renormalizing divides by no less.
  double sum_epsilon;         // It is added to that sum.
  int64_t groups;             // A group of experts scores the sum of its best two.
  int64_t top_groups;         // Only the experts of so many groups compete.
  const float* bias;          // If there is one, experts are picked by their weight plus this.
  const float* scales;        // If there is one, it multiplies each expert's final weight.
  Rows<const int32_t> table;  // If there is one, it has the experts of each token id.
  const int32_t* tokens;
  Routing routing;
  RITORNO_FIELDS(rows, logits, experts, is_sigmoid, takes_weights, renormalize, min_weight_sum,
                 sum_epsilon, groups, top_groups, bias, scales, table, tokens, routing)
};

float largest(const float* scores, int64_t count) {
  Floats peak = broadcast(-kInfinity);
  for (int64_t at = 0; at < count; at += kLanes) peak = maximum(peak, load(scores + at));
  return max_lanes(peak);
}

int64_t take_best(float* scores, int64_t count) {
  const float best = largest(scores, count);
  int64_t at = 0;
  while (!any_lane(load(scores + at) == best)) at += kLanes;
  while (scores[at] != best) ++at;
  scores[at] = -kInfinity;
  return at;
}

void keep_best_groups(const Arguments& arguments, float* scores, float* group_scores) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  const int64_t groups = arguments.groups, size = arguments.experts / groups;
  std::fill_n(group_scores, round_up(groups, kLanes), -kInfinity);
  for (int64_t group = 0; group < groups; ++group) {
    float best = kLowest, second = kLowest;
    for (const float score : std::span(scores + group * size, size)) {
      second = std::max(second, std::min(best, score));
      best = std::max(best, score);
    }
    group_scores[group] = std::max(best + second, kLowest);
  }
  for (int64_t kept = 0; kept < arguments.top_groups; ++kept) take_best(group_scores, groups);
  for (int64_t group = 0; group < groups; ++group) {
    if (group_scores[group] != -kInfinity) std::fill_n(scores + group * size, size, -kInfinity);
  }
}

void route_row(const Arguments& arguments, int64_t row, const Worker& worker) {
  const int64_t experts = arguments.experts;
  const float* logits = arguments.logits[row];
  float* scores = reinterpret_cast<float*>(worker.workspace);
  float* probabilities = scores + round_up(experts, kLanes);
  for (int64_t at = 0; at < experts; at += kLanes) {
    store(scores + at, load_first(logits + at, experts - at, -kInfinity));
  }
  const float peak = largest(scores, experts);
  Floats totals{};
  for (int64_t at = 0; at < experts; at += kLanes) {
    const Floats values = load(scores + at);
    store(probabilities + at, arguments.takes_weights ? values
                              : arguments.is_sigmoid  ? sigmoid(values)
                                                      : exp(values - peak));
    totals += load(probabilities + at);
  }
  const float all_total = arguments.is_sigmoid || arguments.takes_weights ? 1 : sum_lanes(totals);

  // Even NaN must choose real experts, so it ranks above the padding and those already taken.
  const Floats lowest = broadcast(std::numeric_limits<float>::lowest());
  bool has_nan = false;
  for (int64_t at = 0; at < experts; at += kLanes) {
    const Floats values = arguments.bias ? load(probabilities + at) / all_total +
                                               load_first(arguments.bias + at, experts - at)
                                         : load(scores + at);
    const Ints real = lane_numbers() < int32_t(experts - at);
    has_nan |= any_lane(real & (values != values));
    store(scores + at, real ? (values > lowest ? values : lowest) : broadcast(-kInfinity));
  }

  if (arguments.top_groups < arguments.groups) {
    keep_best_groups(arguments, scores, probabilities + round_up(experts, kLanes));
  }

  const Routing routing = arguments.routing;
  float chosen_total = all_total * float(arguments.sum_epsilon);
  for (int64_t choice = 0; choice < routing.top_k; ++choice) {
    routing.experts(row)[choice] = arguments.tokens ? arguments.table[arguments.tokens[row]][choice]
                                                    : take_best(scores, experts);
    chosen_total += probabilities[routing.experts(row)[choice]];
  }
  const float total = arguments.renormalize
                          ? std::max(chosen_total, all_total * float(arguments.min_weight_sum))
                          : all_total;
  // An expert with a NaN is never picked, so the weights must carry the NaN on to the logits.
  const float divisor = has_nan ? std::numeric_limits<float>::quiet_NaN() : total;
  for (int64_t choice = 0; choice < routing.top_k; ++choice) {
    const int32_t expert = routing.experts(row)[choice];
    const float scale = arguments.scales ? arguments.scales[expert] : 1;
    routing.weights(row)[choice] = probabilities[expert] / divisor * scale;
  }
}

}  // namespace

extern constinit const Kernel kRoute{
    "route", &kFieldType<Arguments>, {EachRow<Arguments, route_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
