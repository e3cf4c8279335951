// The blocks of one head's keys, in the order in which attention takes them: stripe by stripe,
// where block b (kBlockKeys absolute positions) is in stripe b mod kStripes.
#pragma once

#include "kernels/attention/kv_cache.h"

namespace ritorno::RITORNO_ISA {

inline constexpr int kBlockKeys = 64;
inline constexpr int kBlockPages = kBlockKeys / kPageTokens;
inline constexpr int kStripes = 8;

// Over the keys [first_key, end_key) that lie in the stripes [first_stripe, end_stripe).
struct KeyWalk {
  const KvCache* cache;
  const int32_t* block_table;
  int64_t head;
  int64_t first_key, end_key;
  int64_t first_stripe, end_stripe;

  int64_t first_block(int64_t stripe) const {
    const int64_t block = first_key / kBlockKeys;
    return block + ((stripe - block) & (kStripes - 1));
  }

  bool has_keys(int64_t block) const { return block * kBlockKeys < end_key; }

  // -1 after the last.
  int64_t block_after(int64_t block) const {
    if (has_keys(block + kStripes)) return block + kStripes;
    for (int64_t stripe = block % kStripes + 1; stripe < end_stripe; ++stripe) {
      if (has_keys(first_block(stripe))) return first_block(stripe);
    }
    return -1;
  }

  // A page outside the keys may not exist. The nearest one stands in, and is to be masked.
  template <class Stored>
  std::array<const Stored*, kBlockPages> pages_of(int64_t block) const {
    std::array<const Stored*, kBlockPages> pages;
    const uint32_t block_size = cache->block_size;
    for (int page = 0; page < kBlockPages; ++page) {
      const uint32_t key =
          std::clamp(block * kBlockKeys + page * kPageTokens, first_key, end_key - 1);
      pages[page] = cache->page<Stored>(block_table[key / block_size], head, key % block_size);
    }
    return pages;
  }
};

// Runs ahead of the arithmetic, through one walk and on into the next. It stays on the last block.
class Lookahead {
 public:
  Lookahead(const KeyWalk& walk, const KeyWalk* following)
      : walk_(&walk), following_(following), block_(walk.first_block(walk.first_stripe)) {}

  template <class Stored>
  auto take() {
    const auto pages = walk_->pages_of<Stored>(block_);
    if (const int64_t after = walk_->block_after(block_); after >= 0) {
      block_ = after;
    } else if (following_) {
      *this = Lookahead(*following_, nullptr);
    }
    return pages;
  }

 private:
  const KeyWalk *walk_, *following_;
  int64_t block_;
};

}  // namespace ritorno::RITORNO_ISA
