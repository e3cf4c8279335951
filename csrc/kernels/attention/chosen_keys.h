// Gathers the keys that one token has chosen, so that attention never visits the others.
//
// The list counts as a sequence of its own, so its keys fall into stripes by their places in it. If
// it has every key, those are their positions, and the result is that of plain attention.
// Layout: the list, a block table, and a cache of one head that holds one stripe at a time.
#pragma once

#include <bit>

#include "kernels/attention/key_walk.h"
#include "kernels/attention/pooled_keys.h"

namespace ritorno::RITORNO_ISA {

class ChosenKeys {
 public:
  static int64_t bytes(const KvCache& cache, int64_t most_keys) {
    const int64_t keys = divide_up(most_keys, kStripes * kBlockKeys) * kBlockKeys;
    return list_bytes(most_keys) + with_cache_format(cache.format, [&]<class Format>(Format) {
             return round_up(keys * cache.token_elements() * sizeof(typename Format::Stored), 64);
           });
  }

  ChosenKeys(const KvCache& cache, int64_t most_keys, std::byte* memory)
      : copy_(cache),
        list_(reinterpret_cast<int32_t*>(memory)),
        table_(list_ + most_keys),
        most_keys_(most_keys) {
    copy_.data = memory + list_bytes(most_keys);
    copy_.block_size = kBlockKeys;
    copy_.heads = 1;
    for (int64_t block = 0; block * kBlockKeys < most_keys; ++block) {
      table_[block] = block / kStripes;
    }
  }

  void add_keys(int64_t first, int64_t end) {
    for (int64_t key = first; key < end && count_ < most_keys_; ++key) list_[count_++] = key;
  }

  void add_pooled(int64_t group) {
    if (count_ < most_keys_) list_[count_++] = ~group;
  }

  KeyWalk walk(int64_t first_stripe, int64_t end_stripe) const {
    return {&copy_, table_, 0, 0, count_, first_stripe, end_stripe};
  }

  // `source` says where the cached keys are, and `table_row` where the pooled ones are.
  template <class Format>
  void gather(int64_t stripe, const KeyWalk& source, const PooledKeys& pooled,
              int64_t table_row) const {
    using Stored = typename Format::Stored;
    const uint32_t block_size = source.cache->block_size;
    for (int64_t block = stripe; block * kBlockKeys < count_; block += kStripes) {
      const int64_t end = std::min(count_, (block + 1) * kBlockKeys);
      for (int64_t at = block * kBlockKeys; at < end; ++at) {
        const int64_t slot = table_[block] * kBlockKeys + at % kBlockKeys;
        if (list_[at] < 0) {
          write_head<Format>(copy_, slot, 0, pooled.of_group(table_row, ~list_[at]), nullptr);
          continue;
        }
        const uint32_t key = list_[at];
        const Stored* from = source.cache->page<Stored>(source.block_table[key / block_size],
                                                        source.head, key % block_size);
        Stored* to = copy_.page<Stored>(table_[block], 0, at % kBlockKeys);
        constexpr int kRest = kPageTokens - 1;
        if ((at | key) % kPageTokens == 0 && at + kRest < end &&
            list_[at + kRest] == list_[at] + kRest) {
          std::copy_n(from, kPageTokens * copy_.token_elements(), to);
          at += kRest;
        } else {
          copy_token<Format>(from, key % kPageTokens, to, at % kPageTokens);
        }
      }
    }
  }

 private:
  static int64_t list_bytes(int64_t most_keys) {
    return round_up((most_keys + divide_up(most_keys, kBlockKeys)) * sizeof(int32_t), 64);
  }

  template <class Format, class Stored>
  void copy_token(const Stored* from, int token, Stored* to, int place) const {
    const KvCache cache = copy_;
    constexpr int kOdd = Format::place(1, 0), kNextLane = Format::place(0, 1);
    const Stored* __restrict key = from + cache.key_index<Format>(token, 0);
    Stored* __restrict key_copy = to + cache.key_index<Format>(place, 0);
    const int64_t end = cache.padded_key_size() / 2 * kCell;
#pragma GCC unroll 8
    for (int64_t at = 0; at < end; at += kCell) {
      key_copy[at] = key[at];
      key_copy[at + kOdd] = key[at + kOdd];
    }
    const int64_t keys = cache.page_key_elements();
    const Stored* __restrict value = from + keys + KvCache::value_index<Format>(token, 0);
    Stored* __restrict value_copy = to + keys + KvCache::value_index<Format>(place, 0);
    const int64_t values = cache.is_latent ? 0 : kPageTokens * cache.padded_value_size();
    for (int64_t at = 0; at < values; at += kPairsPerChunk * kCell) {
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        value_copy[at + lane * kNextLane] = value[at + lane * kNextLane];
      }
    }
    if constexpr (kHasScales<Format>) {
      for (const bool of_value : {false, true}) {
        store(cache.scale(to, place, of_value), load<uint16_t>(cache.scale(from, token, of_value)));
      }
    }
  }

  KvCache copy_;
  int32_t* const list_;  // Positions, and the complements of pooled groups' numbers.
  int32_t* const table_;
  const int64_t most_keys_;
  int64_t count_ = 0;
};

// Calls `visit` with the number of each of the first `count` bits that is set, or with no words, of
// all of them.
inline void each_set_bit(const int32_t* words, int64_t count, auto visit) {
  for (int64_t first = 0; first < count; first += 32) {
    for (uint32_t bits = words ? words[first / 32] : ~0u; bits; bits &= bits - 1) {
      if (const int64_t number = first + std::countr_zero(bits); number < count) visit(number);
    }
  }
}

}  // namespace ritorno::RITORNO_ISA
