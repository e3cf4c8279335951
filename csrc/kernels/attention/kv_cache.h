// One layer's paged cache of keys and values.
//
// Layout: [block][head][page][keys, values]. A page is kChunk tokens, so every block size is read
// the same way. Both parts are cells, ready to be the right-hand side of a product:
//   keys    [vector of tokens][pair of dimensions]   (tokens lie across the lanes)
//   values  [vector of dimensions][pair of tokens]
// Both sizes are padded with zeros to whole chunks. A latent cache has no part for values, since
// each value is the start of its key. In 8 bits, a bfloat16 scale for each key and then for each
// value ends the page.
#pragma once

#include <bit>

#include "kernels/formats/formats.h"

namespace ritorno::RITORNO_ISA {

inline constexpr int kPageTokens = kChunk;
inline constexpr int kMaxHeadSize = 576;  // MAX_HEAD_SIZE in ir/ops/rope.py.

// Its cells are unscaled, and so exact in bfloat16.
struct CacheBytes {
  using Stored = int8_t;
  using Operand = BFloat16::Operand;

  static constexpr int place(int half, int lane) { return half * kLanes + lane; }
  static Floats decode(const Stored* cell, int half) {
    return __builtin_convertvector(widen_quarters(cell + half * kLanes), Floats);
  }
  static Words pairs(const Stored* cell) {
    return Words(decode(cell, 0)) >> 16 | Words(decode(cell, 1));
  }
  static void encode(Stored* target, Floats values) {
    const Halves narrow = __builtin_convertvector(round_to_integers(values), Halves);
    store(target, __builtin_convertvector(narrow, Quarters));
  }
};

template <class Format>
inline constexpr bool kHasScales = std::is_same_v<Format, CacheBytes>;

template <class Function>
inline auto with_cache_format(FormatName name, Function function) {
  return name == FormatName::int8 ? function(CacheBytes{}) : with_format(name, function);
}

struct KvCache {
  void* data;
  FormatName format;
  int64_t block_size;
  int64_t heads;
  int64_t key_size;
  int64_t value_size;
  int64_t is_latent;
  RITORNO_FIELDS(data, format, block_size, heads, key_size, value_size, is_latent)

  int64_t padded_key_size() const { return round_up(key_size, kChunk); }
  int64_t padded_value_size() const { return round_up(value_size, kChunk); }
  int64_t token_values() const { return padded_key_size() + (is_latent ? 0 : padded_value_size()); }
  int64_t token_elements() const {
    return token_values() + (format == FormatName::int8 ? 2 * sizeof(uint16_t) : 0);
  }
  int64_t page_key_elements() const { return kPageTokens * padded_key_size(); }
  int64_t block_elements() const { return block_size * heads * token_elements(); }

  // The keys of the page that holds token `offset` of a block. Its values follow them.
  template <class Stored>
  Stored* page(int64_t block, int64_t head, int64_t offset) const {
    const int64_t first_token = offset - offset % kPageTokens;
    return static_cast<Stored*>(data) +
           ((block * heads + head) * block_size + first_token) * token_elements();
  }

  template <class Byte>
  Byte* scale(Byte* page, int token, bool of_value) const {
    const int before = of_value && !is_latent ? kPageTokens : 0;
    return page + kPageTokens * token_values() + (before + token) * sizeof(uint16_t);
  }

  template <class Format>
  int64_t key_index(int token, int dimension) const {
    return token / kLanes * kLanes * padded_key_size() + dimension / 2 * kCell +
           Format::place(dimension % 2, token % kLanes);
  }

  template <class Format>
  static int64_t value_index(int token, int dimension) {
    return (dimension / kLanes * kPairsPerChunk + token / 2) * kCell +
           Format::place(token % 2, dimension % kLanes);
  }

  // Copies the start of each of a page's keys into the layout of values.
  template <class Format, class Stored>
  const Stored* latent_values(const Stored* keys, Stored* copy) const {
    for (int first = 0; first < padded_value_size(); first += kLanes) {
      for (int token = 0; token < kPageTokens; token += kLanes) {
        const Stored* cells = keys + key_index<Format>(token, first);
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int at = 0; at < kLanes; ++at)
          square[at] = Format::decode(cells + at / 2 * kCell, at % 2);
        transpose(square);
#pragma GCC unroll 8
        for (int at = 0; at < kLanes; at += 2) {
          Stored* cell = copy + value_index<Format>(token + at, first);
          if constexpr (std::is_same_v<Format, BFloat16>) {
            store(cell, Words(square[at]) >> 16 | Words(square[at + 1]));
          } else {
            Format::encode(cell, square[at]);
            Format::encode(cell + kLanes, square[at + 1]);
          }
        }
      }
    }
    return copy;
  }
};

// Stores the scale that takes the largest value to the largest code, and returns its inverse. If a
// value is not finite, nor is the scale.
inline float store_scale(int8_t* target, const float* values, int64_t size) {
  Floats peaks{}, zeros{};
  for (int at = 0; at < size; at += kLanes) {
    const Floats own = load_first(values + at, size - at);
    peaks = maximum(absolute(own), peaks);
    zeros += own * 0;
  }
  const float exact = max_lanes(peaks) / 127 + sum_lanes(zeros);
  const uint16_t rounded_up =
      exact == exact ? (std::bit_cast<uint32_t>(exact) + 0xffff) >> 16 : 0x7fc0;
  store(target, rounded_up);
  return exact > 1e-30f ? 1 / BFloat16::widen(rounded_up) : 0;
}

template <class Format>
void write_head(const KvCache& cache, int64_t slot, int64_t head, const float* key,
                const float* value) {
  using Stored = typename Format::Stored;
  Stored* keys = cache.page<Stored>(slot / cache.block_size, head, slot % cache.block_size);
  Stored* values = keys + cache.page_key_elements();
  const int token = slot % kPageTokens;
  float key_factor = 1, value_factor = 1;
  if constexpr (kHasScales<Format>) {
    key_factor = store_scale(cache.scale(keys, token, false), key, cache.key_size);
    if (value) value_factor = store_scale(cache.scale(keys, token, true), value, cache.value_size);
  }
  Stored lanes[kLanes];
  for (int at = 0; at < cache.padded_key_size(); at += kLanes) {
    Format::encode(lanes, load_first(key + at, cache.key_size - at) * key_factor);
    Stored* cells = keys + cache.key_index<Format>(token, at);
    for (int lane = 0; lane < kLanes; ++lane) {
      cells[lane / 2 * kCell + Format::place(lane % 2, 0)] = lanes[lane];
    }
  }
  for (int at = 0; value && at < cache.padded_value_size(); at += kLanes) {
    Format::encode(lanes, load_first(value + at, cache.value_size - at) * value_factor);
    Stored* cell = values + KvCache::value_index<Format>(token, at);
    for (int lane = 0; lane < kLanes; ++lane) cell[Format::place(0, lane)] = lanes[lane];
  }
}

}  // namespace ritorno::RITORNO_ISA
