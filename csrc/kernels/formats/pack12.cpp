// Encodes a bfloat16 PackedMatrix as Packed12.
#include "kernels/matmul/decoding_strips.h"

namespace ritorno::RITORNO_ISA {
namespace {

using Miss = Packed12::Miss;

struct Arguments {
  PackedMatrix source;
  PackedMatrix target;
  int64_t* counts;  // The misses listed, and the panels that found no room for theirs.
  RITORNO_FIELDS(source, target, counts)
};

constexpr uint16_t kExponentStep = 0x80, kWindow = 16 * kExponentStep;

template <class Visit>
void each_step(const Layout<Plain<BFloat16>>& source, int64_t panel, Visit visit) {
  for (int64_t chunk = 0; chunk < source.chunks; ++chunk) {
    for (int pair = 0; pair < kPairsPerChunk; ++pair) {
      const std::byte* step = source.step(panel, chunk, pair);
      visit(chunk, pair, load<Shorts>(step), load<Shorts>(step + sizeof(Shorts)));
    }
  }
}

Shorts is_miss(Shorts weights, uint16_t base) {
  return Shorts((weights & 0x7fff) - base >= kWindow);
}

// The window that ends at the largest weight, moved down while that makes for fewer misses.
uint16_t choose_base(const Layout<Plain<BFloat16>>& source, int64_t panel) {
  Shorts peaks{};
  each_step(source, panel, [&](int64_t, int, Shorts one, Shorts other) {
    for (const Shorts exponents : {one & 0x7f80, other & 0x7f80}) {
      peaks = exponents > peaks ? exponents : peaks;
    }
  });
  int base = 0;
  for (int at = 0; at < kCell; ++at) base = std::max(base, peaks[at] + kExponentStep - kWindow);
  const auto misses_from = [&](uint16_t candidate) {
    Shorts counts{};
    each_step(source, panel, [&](int64_t, int, Shorts one, Shorts other) {
      counts -= is_miss(one, candidate) + is_miss(other, candidate);
    });
    int64_t total = 0;
    for (int at = 0; at < kCell; ++at) total += counts[at];
    return total;
  };
  for (int64_t fewest = misses_from(base); base > 0; base -= kExponentStep) {
    const int64_t lower = misses_from(base - kExponentStep);
    // Below a far outlier, nearly all miss for a while.
    if (lower >= fewest && lower < source.chunks * kStagedChunk * 31 / 32) break;
    fewest = lower;
  }
  return base;
}

void encode_panel(const Arguments& arguments, int64_t panel, Miss* misses) {
  constexpr int64_t kRoom = kWorkspaceBytes / sizeof(Miss) - 1;
  using Bytes = uint8_t __attribute__((vector_size(kCell)));
  const Layout<Plain<BFloat16>> source(arguments.source);
  const Layout<Packed12> target(arguments.target);
  const uint16_t base = choose_base(source, panel);
  int64_t count = 0;
  each_step(source, panel, [&](int64_t chunk, int pair, Shorts one, Shorts other) {
    const Shorts missing[] = {is_miss(one, base), is_miss(other, base)};
    const Shorts first = (one - base) & ~missing[0], second = (other - base) & ~missing[1];
    std::byte* step = target.step(panel, chunk, pair);
    store(step, first | (second & 0x0780) << 4);
    store(step + 2 * kCell, __builtin_convertvector((second & 0x7f) | (second >> 8 & 0x80), Bytes));
    if (!any_lane(Ints(missing[0] | missing[1]) != 0)) return;
    for (int at = 0; at < kPanelStep; ++at) {
      const int v = at / kCell, element = at % kCell;
      if (!missing[v][element]) continue;
      // Padding may hold any finite value.
      if (chunk * kChunk + 2 * pair + element % 2 >= arguments.source.depth) continue;
      if (arguments.source.column_at(2 * panel + v, element / 2) < 0) continue;
      const uint32_t place = chunk * kStagedChunk + pair * kPanelStep + at;
      misses[std::min(count++, kRoom)] = {place, (v ? other : one)[element]};
    }
  });
  misses[std::min(count++, kRoom)] = {Packed12::kNoMoreMisses, 0};
  const int64_t first = __atomic_fetch_add(arguments.counts, count, __ATOMIC_RELAXED);
  if (count > kRoom || first + count > target.most_misses()) {
    __atomic_fetch_add(arguments.counts + 1, 1, __ATOMIC_RELAXED);
    return;
  }
  *target.side<Packed12::Side>(panel) = {uint32_t(first), base};
  std::copy_n(misses, count, target.misses() + first);
}

Tiles open(const Arguments& arguments, int) { return {arguments.source.panels(), true}; }

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  for (int64_t panel = begin; panel < end; ++panel) {
    encode_panel(arguments, panel, reinterpret_cast<Miss*>(worker.workspace));
  }
}

}  // namespace

extern constinit const Kernel kPack12{
    "pack12", &kFieldType<Arguments>, {kStage<Arguments, open, run>}};

}  // namespace ritorno::RITORNO_ISA
