// Encodes a plain PackedMatrix as Float8, Integers or TwoLevel. Each lane has a column of its own.
#include "kernels/matmul/integer_strips.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  PackedMatrix source;
  PackedMatrix target;
  // For Float8, if the source's values are codes already: [column][group].
  Rows<const float> scales;
  RITORNO_FIELDS(source, target, scales)
};

// One vector's steps from `first` on, with zeros past the depth.
void read_steps(const PackedMatrix& source, int64_t vector, int64_t first,
                std::span<Floats> steps) {
  with_format(source.format, [&]<class Format>(Format) {
    const Layout<Plain<Format>> layout(source);
    for (int64_t step = first; Floats& values : steps) {
      values = Floats{};
      if (step < source.depth) {
        const auto* cells = reinterpret_cast<const typename Format::Stored*>(
            layout.step(vector / 2, step / kChunk, step % kChunk / 2));
        values = Format::decode(cells + vector % 2 * kCell, step % 2);
      }
      ++step;
    }
  });
}

Floats inverse(Floats values) { return absolute(values) > 1e-30f ? 1 / values : Floats{}; }

// With its sign.
Floats largest(std::span<const Floats> steps) {
  Floats peak{};
  for (const Floats values : steps) {
    peak = (absolute(values) > absolute(peak)) | (values != values) ? values : peak;
  }
  return peak;
}

// To the nearest E4M3, with ties to even.
Words float8_codes(Floats values) {
  const Floats size = absolute(values) < 448.0f ? absolute(values) : broadcast(448);
  const Words normal = (Words(size) - (120 << 23) + 0x7ffff + (Words(size) >> 20 & 1)) >> 20;
  // The last place of 2^14 is worth 2^-9, as a subnormal code's is.
  return (size < 0x1p-6f ? Words(size + 0x1p14f) & 0xf : normal) | (Words(values) >> 24 & 0x80);
}

void encode(const Arguments& arguments, const Layout<Float8>& target, int64_t vector) {
  for (int64_t first = 0; first < target.chunks; first += Float8::kGroupChunks) {
    const int64_t group = first / Float8::kGroupChunks;
    Floats steps[Float8::kGroupChunks * kChunk];
    read_steps(arguments.source, vector, first * kChunk, steps);
    Floats scale = absolute(largest(steps)) / 448, factor = inverse(scale);
    for (int lane = 0; arguments.scales.data && lane < kLanes; ++lane) {
      const int64_t column = arguments.source.column_at(vector, lane);
      scale[lane] = column < 0 ? 0 : arguments.scales[column][group];
      factor[lane] = 1;
    }
    store(target.side<float>(vector / 2) + (2 * group + vector % 2) * kLanes, scale * 256);
    const int64_t chunks = std::min<int64_t>(Float8::kGroupChunks, target.chunks - first);
    for (int step = 0; step < chunks * kChunk; step += 2) {
      const Words pairs =
          float8_codes(steps[step] * factor) | float8_codes(steps[step + 1] * factor) << 8;
      store(target.step(vector / 2, first + step / kChunk, step % kChunk / 2) + vector % 2 * kCell,
            __builtin_convertvector(pairs, Halves));
    }
  }
}

template <int Bits>
Ints integer_codes(Floats scaled) {
  constexpr float kLowest = -(1 << (Bits - 1)), kHighest = -kLowest - 1;
  return round_to_integers(-maximum(-maximum(scaled, broadcast(kLowest)), broadcast(-kHighest)));
}

Floats to_bfloat16(Floats values) { return Floats((Words(values) + 0x8000) & 0xffff0000u); }

// Of scales that put the largest weight near the lowest code, the one with the least error.
template <int Bits>
Floats choose_scale(std::span<const Floats> steps) {
  constexpr int kCandidates = 12;
  constexpr float kFirst = Bits == 8 ? 128.4f : 8.5f, kSpacing = Bits == 8 ? 0.8f : 0.15f;
  const Floats peak = largest(steps);
  Floats best = peak, least = broadcast(kInfinity);
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    const Floats scale = to_bfloat16(peak / (candidate * kSpacing - kFirst));
    const Floats factor = inverse(scale);
    Floats error{};
    for (const Floats values : steps) {
      const Floats codes = __builtin_convertvector(integer_codes<Bits>(values * factor), Floats);
      const Floats difference = multiply_add(codes, scale, -values);
      error = multiply_add(difference, difference, error);
    }
    best = error < least ? scale : best;
    least = error < least ? error : least;
  }
  return best;
}

// The target must be zeroed, or hold just the panel's other vector.
template <int Bits, int GroupChunks>
void encode(const Arguments& arguments, const Layout<Integers<Bits, GroupChunks>>& target,
            int64_t vector) {
  using Format = Integers<Bits, GroupChunks>;
  const int v = vector % 2;
  const auto merge = [](void* place, Words bits) { store(place, load<Words>(place) | bits); };
  for (int64_t first = 0; first < target.chunks; first += GroupChunks) {
    Floats steps[GroupChunks * Format::kDepth];
    read_steps(arguments.source, vector, first * Format::kDepth, steps);
    const Floats scale = choose_scale<Bits>(steps), factor = inverse(scale);
    merge(target.template side<uint16_t>(vector / 2) + first / GroupChunks * kCell,
          Words(scale) >> 16 << 16 * v);
    const int quads = std::min<int64_t>(GroupChunks, target.chunks - first) * kPlanes;
    for (int quad = 0; quad < quads; ++quad) {
      Words bits{};
      for (int step = 4 * quad; step < 4 * quad + 4; ++step) {
        const Words codes = Words(integer_codes<Bits>(steps[step] * factor) + Format::kOffset);
        bits |= (codes & 0xff) << Format::shift(step, v);
      }
      std::byte* step = target.step(vector / 2, first + quad / kPlanes, quad % kPlanes);
      merge(step + Format::vector_offset(v), bits);
    }
  }
}

Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

Ints nearest_up_to(Floats scaled, float most) {
  return round_to_integers(-maximum(-maximum(scaled, Floats{}), broadcast(-most)));
}

// Of several grids of codes laid over the steps' range, each then fitted to its own codes by least
// squares, the one with the least error. Its offset is never above zero.
Scaling choose_grid(std::span<const Floats> steps, float most) {
  Floats lowest{}, highest = steps[0], sum{}, sum_of_squares{};
  for (const Floats values : steps) {
    lowest = -maximum(-values, -lowest);
    highest = maximum(values, highest);
    sum += values;
    sum_of_squares = multiply_add(values, values, sum_of_squares);
  }
  Scaling best{(highest - lowest) / most + sum * 0, lowest};  // A NaN stays one.
  Floats least = broadcast(kInfinity);
  const auto try_grid = [&](Scaling grid) {
    const Floats factor = inverse(grid.scale), shift = -grid.offset * factor;
    Floats codes_sum{}, squares{}, products{};
    for (const Floats values : steps) {
      const Floats codes = to_floats(nearest_up_to(multiply_add(values, factor, shift), most));
      codes_sum += codes;
      squares = multiply_add(codes, codes, squares);
      products = multiply_add(codes, values, products);
    }
    const float count = steps.size();
    const Floats scale =
        (count * products - codes_sum * sum) * inverse(count * squares - codes_sum * codes_sum);
    const Floats offset = (sum - scale * codes_sum) / count;
    const Floats error = sum_of_squares - scale * products - offset * sum;
    const Ints is_better = (error < least) & (offset <= 0) & (scale > 0);
    best = {is_better ? scale : best.scale, is_better ? offset : best.offset};
    least = is_better ? error : least;
  };
  // Each end of the range lies so many codes beyond the grid.
  constexpr float kOverhangs[] = {-0.4f, -0.15f, 0.1f, 0.35f, 0.6f};
  for (const float below : kOverhangs) {
    for (const float above : kOverhangs) {
      const Floats scale = (highest - lowest) / (most + below + above);
      try_grid({scale, lowest + below * scale});
    }
  }
  try_grid(best);
  return best;
}

// The target must be zeroed, or hold just the panel's other vector.
template <int Bits>
void encode(const Arguments& arguments, const Layout<TwoLevel<Bits>>& target, int64_t vector) {
  using Format = TwoLevel<Bits>;
  constexpr int kGroupChunks = 8;
  const int64_t panel = vector / 2;
  const int v = vector % 2;
  store(target.template side<float>(panel) + v * kLanes, broadcast(1));
  for (int64_t first = 0; first < target.chunks; first += kGroupChunks) {
    const int chunks = std::min<int64_t>(kGroupChunks, target.chunks - first);
    Floats steps[kGroupChunks][Format::kDepth], scales[kGroupChunks], offsets[kGroupChunks];
    for (int chunk = 0; chunk < chunks; ++chunk) {
      read_steps(arguments.source, vector, (first + chunk) * Format::kDepth, steps[chunk]);
      const Scaling grid = choose_grid(steps[chunk], Format::kMost);
      scales[chunk] = grid.scale;
      offsets[chunk] = grid.offset;
    }
    const Fields fields{target.group_at(panel, first), v};
    Floats factors[2];
    for (int field = 0; const Floats* wanted : {scales, offsets}) {
      // The unit is often a subnormal float16, so it is rounded away from zero.
      const Floats unit = largest({wanted, size_t(chunks)}) / 255;
      const Floats half_step = unit < 0 ? broadcast(-0x1p-25f) : broadcast(0x1p-25f);
      store(fields.at(field), to_float16(unit + half_step));
      factors[field] = inverse(fields.float16(field));
      ++field;
    }
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Ints bytes = nearest_up_to(scales[chunk] * factors[0], 255) |
                         nearest_up_to(offsets[chunk] * factors[1], 255) << 8;
      store(fields.at(2 + chunk), __builtin_convertvector(bytes, Halves));
      const Scaling grid = Format::of(fields, chunk, 0);
      const Floats factor = inverse(grid.scale);
      for (int step = 0; step < Format::kDepth; ++step) {
        const Ints codes =
            nearest_up_to((steps[chunk][step] - grid.offset) * factor, Format::kMost);
        Format::write(target.step(panel, first + chunk), target.plane_bytes, step / 4 * 2 + v,
                      Words(codes) << 8 * (step % 4));
      }
    }
  }
}

Tiles open(const Arguments& arguments, int) { return {arguments.source.panels(), true}; }

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker&) {
  with_weight_format(arguments.target.format, [&]<class Format>(Format) {
    const Layout<Format> target(arguments.target);
    if constexpr (requires { encode(arguments, target, 0); }) {
      for (int64_t vector = 2 * begin; vector < 2 * end; ++vector)
        encode(arguments, target, vector);
    }
  });
}

}  // namespace

extern constinit const Kernel kQuantize{
    "quantize", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
