// Questions about one row of scores over the vocabulary, each a vector pass or a few. None sorts.
// Reduction order: lane by lane along the row, then across the lanes.
#pragma once

#include <bit>
#include <cmath>

#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {

struct Scores {
  const float* data;
  int64_t size;

  // Calls `visit(first token, scores)` for each vector. Lanes past the end hold -infinity.
  template <class Visit>
  void each(Visit visit) const {
    int64_t token = 0;
    for (; token + kLanes <= size; token += kLanes) visit(token, load(data + token));
    if (token < size) visit(token, load_first(data + token, size - token, -kInfinity));
  }

  bool is_finite() const {
    Floats zeros{};  // A score times 0 is NaN unless the score is finite.
    int64_t token = 0;
    for (; token + kLanes <= size; token += kLanes) zeros += load(data + token) * 0.0f;
    if (token < size) zeros += load_first(data + token, size - token, 0.0f) * 0.0f;
    return sum_lanes(zeros) == 0;
  }

  float peak() const {
    Floats peaks = broadcast(-kInfinity);
    each([&](int64_t, Floats scores) { peaks = maximum(scores, peaks); });
    return max_lanes(peaks);
  }

  // The token with the largest `key(first token, scores)`. Ties go to the lowest id, and a row with
  // no key above -infinity gives token 0.
  template <class Key>
  int32_t best(Key key) const {
    Floats peaks = broadcast(-kInfinity);
    Ints starts{};
    each([&](int64_t token, Floats scores) {
      const Floats keys = key(token, scores);
      starts = keys > peaks ? Ints{} + int32_t(token) : starts;
      peaks = maximum(keys, peaks);
    });
    const Ints tokens = starts + lane_numbers();
    int winner = 0;
    for (int lane = 1; lane < kLanes; ++lane) {
      const bool ties_lower = peaks[lane] == peaks[winner] && tokens[lane] < tokens[winner];
      if (peaks[lane] > peaks[winner] || ties_lower) winner = lane;
    }
    return tokens[winner];
  }

  int32_t count_above(float floor) const {
    Ints counts{};
    each([&](int64_t, Floats scores) { counts = scores > floor ? counts + 1 : counts; });
    int32_t count = 0;
    for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
    return count;
  }

  // The sum of exp(score - shift) over the scores above `floor`.
  float mass_above(float floor, float shift = 0) const {
    Floats mass{};
    each([&](int64_t, Floats scores) { mass += scores > floor ? exp(scores - shift) : Floats{}; });
    return sum_lanes(mass);
  }

  // A floor with the `count` best scores above it, and any that tie with the last of them. The
  // scores must be at most 0: the bits of negative floats are ordered, so it bisects on those.
  float floor_of_best(int32_t count) const {
    uint32_t too_high = std::bit_cast<uint32_t>(-0.0f),
             enough = std::bit_cast<uint32_t>(-kInfinity);
    while (enough - too_high > 1) {
      const uint32_t middle = too_high + (enough - too_high) / 2;
      const int32_t above = count_above(std::bit_cast<float>(middle));
      (above >= count ? enough : too_high) = middle;
      if (above == count) break;
    }
    return std::bit_cast<float>(enough);
  }

  // The highest floor with at least so much mass above it, in the same way.
  float floor_of_mass(float mass) const {
    uint32_t too_high = std::bit_cast<uint32_t>(-std::numeric_limits<float>::min()) - 1,
             enough = std::bit_cast<uint32_t>(-kInfinity);
    while (enough - too_high > 1) {
      const uint32_t middle = too_high + (enough - too_high) / 2;
      (mass_above(std::bit_cast<float>(middle)) >= mass ? enough : too_high) = middle;
    }
    return std::bit_cast<float>(enough);
  }

  // Writes the `count` best tokens and their scores, best first. count <= size.
  void list_best(int32_t count, int32_t* tokens, float* values) const {
    if (count == 0) return;
    int32_t listed = 0;
    each([&](int64_t first, Floats scores) {
      if (listed == count && !any_lane(scores > values[count - 1])) return;
      for (int64_t token = first; token < std::min(size, first + kLanes); ++token) {
        if (listed == count && !(data[token] > values[count - 1])) continue;
        int32_t place = listed < count ? listed++ : count - 1;
        for (; place > 0 && data[token] > values[place - 1]; --place) {
          tokens[place] = tokens[place - 1];
          values[place] = values[place - 1];
        }
        tokens[place] = token;
        values[place] = data[token];
      }
    });
  }
};

}  // namespace ritorno::RITORNO_ISA
