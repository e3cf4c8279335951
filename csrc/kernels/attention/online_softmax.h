// Attention of a few query rows over one head's keys: the routine that prefill and decode share.
//
// Reduction order: key block b (kBlockKeys absolute positions) feeds accumulator b mod kStripes, in
// order of b, and the accumulators merge in order. A masked key adds exactly zero and an empty
// accumulator merges exactly, so a row's result is the same whichever rows share its tile, and
// whether one thread runs the stripes or eight do. Scores are in base 2.
#pragma once

#include "kernels/attention/key_walk.h"
#include "kernels/matmul/multiply.h"

namespace ritorno::RITORNO_ISA {

inline constexpr int kMaxQueryRows = 48;

// For each row, the largest score so far and the sums of weighted values and of weights.
// Layout: [kMaxQueryRows peaks][row][padded value size + one vector of partial weight sums].
class Accumulator {
 public:
  static constexpr int64_t floats(int64_t rows, int64_t padded_size) {
    return kMaxQueryRows + rows * (padded_size + kLanes);
  }

  Accumulator(float* memory, int64_t rows, int64_t padded_size)
      : peaks(memory), sums{memory + kMaxQueryRows, padded_size + kLanes}, rows_(rows) {}

  void clear() {
    // Finite, so that the difference of two empty peaks is 0 and not NaN.
    std::fill_n(peaks, kMaxQueryRows, -1e30f);
    std::fill_n(sums.data, rows_ * sums.stride, 0.0f);
  }

  float* weight_sums(int64_t row) const { return sums[row] + sums.stride - kLanes; }

  void merge(const Accumulator& other) {
    for (int64_t first = 0; first < rows_; first += kLanes) {
      const Floats ours = load(peaks + first), theirs = load(other.peaks + first);
      const Floats peak = maximum(ours, theirs);
      const Floats our_scale = exp2(ours - peak), their_scale = exp2(theirs - peak);
      store(peaks + first, peak);
      for (int64_t row = first; row < std::min(rows_, first + kLanes); ++row) {
        const float keep = our_scale[row - first], take = their_scale[row - first];
        for (int64_t at = 0; at < sums.stride; at += kLanes) {
          store(sums[row] + at, load(sums[row] + at) * keep + load(other.sums[row] + at) * take);
        }
      }
    }
  }

  void copy_row(int64_t row, const Accumulator& other, int64_t its_row) {
    peaks[row] = other.peaks[its_row];
    std::copy_n(other.sums[its_row], sums.stride, sums[row]);
  }

  // A sink is one more score, which has no value.
  void write_row(int64_t row, float* output, int64_t value_size, const float* sink) const {
    const float sunk = sink ? exp2(broadcast(*sink * kLog2E - peaks[row]))[0] : 0;
    const float scale = 1 / (sum_lanes(load(weight_sums(row))) + sunk);
    for (int64_t at = 0; at < value_size; at += kLanes) {
      store_first(output + at, load(sums[row] + at) * scale, value_size - at);
    }
  }

  float* const peaks;
  const Rows<float> sums;

 private:
  const int64_t rows_;
};

// Lives in a worker's workspace.
template <class Format>
class QueryTile {
  using Stored = typename Format::Stored;
  using Operand = typename Format::Operand;
  using Pages = std::array<const Stored*, kBlockPages>;

  static constexpr int kLineElements = 64 / sizeof(Stored);
  static constexpr int kStreams = 2 * kBlockPages;
  using Streams = std::array<const Stored*, kStreams>;

  static constexpr int kVectors = kAccumulators >= 24 ? 4 : 2;
  static constexpr int kTileHeight = kAccumulators / kVectors;

 public:
  // `following` is what this worker will read next, if that is known.
  QueryTile(const KeyWalk& walk, const KeyWalk* following, int64_t rows)
      : cache_(*walk.cache), walk_(walk), lookahead_(walk, following), tiles_(rows, kTileHeight) {
    const int64_t key_elements = cache_.page_key_elements();
    const Pages pages = lookahead_.take<Stored>();
    next_ = lookahead_.take<Stored>();
    for (int64_t at = 0; at < key_elements; at += kLineElements) {
      for (int page = 0; page < kBlockPages; ++page) {
        prefetch(pages[page] + at);
        prefetch(pages[page] + key_elements + at);
        prefetch(next_[page] + at);
      }
    }
  }

  // The row attends to the keys [first_key, end_key). Rows come in order of position.
  void set_keys(int64_t row, int64_t first_key, int64_t end_key) {
    first_keys_[row] = first_key;
    end_keys_[row] = end_key;
  }

  // With a `cap`, a score s becomes cap * tanh(s / cap).
  void set_queries(const float* const* rows, float scale, float cap = 0) {
    cap_ = cap * kLog2E;
    for (int64_t tile = 0; tile < tiles_.count; ++tile) {
      const int64_t first = tiles_.first(tile);
      pack_tile(queries_ + first * cache_.padded_key_size(), tiles_.size_of(tile), cache_.key_size,
                scale * kLog2E, [&](int64_t row) { return rows[first + row]; });
    }
  }

  // While a block is multiplied, the next one's values and the keys of the one after are fetched.
  // That is eight streams, which keep more reads in flight than the four pages of one block would.
  void accumulate(int stripe, Accumulator& accumulator) {
    accumulator.clear();
    const int64_t key_elements = cache_.page_key_elements();
    for (int64_t block = walk_.first_block(stripe); walk_.has_keys(block); block += kStripes) {
      const Pages pages = walk_.pages_of<Stored>(block), later = lookahead_.take<Stored>();
      Streams streams;
      for (int page = 0; page < kBlockPages; ++page) {
        streams[page] = next_[page] + key_elements;
        streams[kBlockPages + page] = later[page];
      }
      if constexpr (kHasScales<Format>) read_scales(pages, later);
      score(pages, streams);
      for (const Stored*& stream : streams) stream += key_elements / 2;
      // Memory would idle during the softmax, so that starts on what add_values fetches.
      weigh(block * kBlockKeys, accumulator, [&streams, key_elements, line = 0u]() mutable {
        if (line / kStreams * kLineElements >= key_elements / 2) return;
        for (const unsigned end = line + kLanes / 4; line < end; ++line) {
          prefetch(streams[line % kStreams] + line / kStreams * kLineElements);
        }
      });
      add_values(block, pages, streams, accumulator);
      next_ = later;
    }
  }

 private:
  int64_t first_key() const { return walk_.first_key; }
  int64_t end_key() const { return walk_.end_key; }

  // For each cell that a product reads, from its `first` on, fetches one from the streams in turn.
  template <int Vectors>
  static auto prefetcher(const Streams& streams, int64_t first) {
    return [&streams, first](int64_t chunk, int pair) {
      const int64_t depth = (first + chunk * kPairsPerChunk * Vectors) / kStreams;
#pragma GCC unroll 4
      for (int cell = pair * Vectors; cell < (pair + 1) * Vectors; ++cell) {
        const Stored* target = streams[cell % kStreams] + (depth + cell / kStreams) * kCell;
        for (int at = 0; at < kCell; at += kLineElements) prefetch(target + at);
      }
    };
  }

  void read_scales(const Pages& pages, const Pages& later) {
    for (const Stored* page : later) prefetch(cache_.scale(page, 0, false));
    for (int key = 0; key < kBlockKeys; key += kLanes) {
      for (const bool of_value : {false, true}) {
        const Stored* scales = cache_.scale(pages[key / kPageTokens], key % kPageTokens, of_value);
        store(scales_[of_value] + key, widen_halves(load<Halves>(scales)) << 16);
      }
    }
  }

  // scores_ = queries x keys.
  void score(const Pages& pages, const Streams& streams) {
    const int64_t size = cache_.padded_key_size();
    for (int key = 0; key < kBlockKeys; key += kVectors * kLanes) {
      const Stored* keys[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        const int token = key + v * kLanes;
        keys[v] = pages[token / kPageTokens] + token % kPageTokens * size;
      }
      const auto cell = [=](int64_t chunk, int pair, int v) {
        return keys[v] + (chunk * kPairsPerChunk + pair) * kCell;
      };
      const auto fetch_ahead = prefetcher<kVectors>(streams, key * size / kCell);
      for (int64_t tile = 0; tile < tiles_.count; ++tile) {
        const int64_t first = tiles_.first(tile);
        with_height<kTileHeight>(tiles_.size_of(tile), [&](auto height) {
          multiply_tile<Format, height, kVectors>(queries_ + first * size, size / kChunk, cell,
                                                  fetch_ahead, {scores_[first] + key, kBlockKeys},
                                                  false);
        });
      }
    }
  }

  // Masks a row's scores by selection, since an unwritten key may be NaN. Returns the largest.
  float mask_row(int64_t row, int64_t block_key) {
    const int32_t first = first_keys_[row] - block_key, end = end_keys_[row] - block_key;
    const bool whole = first <= 0 && end >= kBlockKeys;
    Floats peak = broadcast(-kInfinity);
    for (int key = 0; key < kBlockKeys; key += kLanes) {
      Floats scores = load(scores_[row] + key);
      if constexpr (kHasScales<Format>) store(scores_[row] + key, scores *= load(scales_[0] + key));
      if (cap_) {
        scores = cap_ * (2.0f / (1.0f + exp(scores * (-2 / cap_))) - 1.0f);
        store(scores_[row] + key, scores);
      }
      if (!whole) {
        const Ints keys = lane_numbers() + key;
        scores = (keys >= first) & (keys < end) ? scores : broadcast(-kInfinity);
        store(scores_[row] + key, scores);
      }
      peak = maximum(peak, scores);
    }
    return max_lanes(peak);
  }

  // weights_ = 2^(scores_ - peak), and the accumulator is rescaled to the new peak.
  void weigh(int64_t block_key, Accumulator& accumulator, auto fetch_ahead) {
    alignas(64) float block_peaks[kMaxQueryRows] = {}, rescales[kMaxQueryRows];
    for (int64_t row = 0; row < tiles_.total; ++row) {
      fetch_ahead();
      block_peaks[row] = mask_row(row, block_key);
    }
    for (int64_t row = 0; row < tiles_.total; row += kLanes) {
      const Floats old_peaks = load(accumulator.peaks + row);
      const Floats peaks = maximum(old_peaks, load(block_peaks + row));
      store(rescales + row, exp2(old_peaks - peaks));
      store(accumulator.peaks + row, peaks);
    }
    const Rows<float> sums = accumulator.sums;
    for (int64_t tile = 0; tile < tiles_.count; ++tile) {
      const int64_t first = tiles_.first(tile), height = tiles_.size_of(tile);
      for (int64_t row = first; row < first + height; ++row) {
        const float rescale = rescales[row], peak = accumulator.peaks[row];
        for (int64_t at = 0; at < sums.stride; at += kLanes) {
          store(sums[row] + at, load(sums[row] + at) * rescale);
        }
        Operand* target = weights_ + first * kBlockKeys + (row - first) * kChunk;
        Floats total = load(accumulator.weight_sums(row));
        for (int key = 0; key < kBlockKeys; key += kLanes) {
          fetch_ahead();
          Floats weights = exp2(load(scores_[row] + key) - peak);
          total += weights;
          if constexpr (kHasScales<Format>) {  // An unwritten scale may be NaN.
            weights = weights == 0 ? weights : weights * load(scales_[1] + key);
          }
          store_operand(target + key / kChunk * height * kChunk + key % kChunk, weights);
        }
        store(accumulator.weight_sums(row), total);
      }
    }
  }

  // A page's values, or a copy with zeros outside the tile's keys: a weight of 0 times NaN is NaN.
  const Stored* clean_values(const Stored* values, int64_t page_key, Stored* copy) const {
    const bool is_inside = page_key >= first_key() && page_key + kPageTokens <= end_key();
    if (is_inside || kHasScales<Format>) return values;
    constexpr int kStrip = kPairsPerChunk * kCell;
    Stored keep[kStrip];
    for (int token = 0; token < kPageTokens; ++token) {
      const bool inside = page_key + token >= first_key() && page_key + token < end_key();
      for (int lane = 0; lane < kLanes; ++lane) {
        keep[KvCache::value_index<Format>(token, lane)] = inside;
      }
    }
    const int64_t elements = kPageTokens * cache_.padded_value_size();
    for (int64_t strip = 0; strip < elements; strip += kStrip) {
      for (int at = 0; at < kStrip; ++at) {
        const Stored value = values[strip + at];
        copy[strip + at] = keep[at] ? value : Stored{};
      }
    }
    return copy;
  }

  // accumulator += weights_ x values.
  void add_values(int64_t block, Pages pages, const Streams& streams, Accumulator& accumulator) {
    const int64_t block_key = block * kBlockKeys;
    const int64_t first_page = std::max<int64_t>(first_key() - block_key, 0) / kPageTokens;
    const int64_t end_page =
        std::min<int64_t>(divide_up(end_key() - block_key, kPageTokens), kBlockPages);
    for (int64_t page = first_page; page < end_page; ++page) {
      const Stored* values = cache_.is_latent
                                 ? cache_.latent_values<Format>(pages[page], copies_[page])
                                 : pages[page] + cache_.page_key_elements();
      pages[page] = clean_values(values, block_key + page * kPageTokens, copies_[page]);
    }
    const auto add_columns = [&](int64_t column, auto vectors) {
      const auto cell = [&](int64_t page, int pair, int v) {
        return pages[first_page + page] + column * kPageTokens +
               (v * kPairsPerChunk + pair) * kCell;
      };
      const auto fetch_ahead = prefetcher<vectors>(streams, column * kBlockKeys / kCell);
      for (int64_t tile = 0; tile < tiles_.count; ++tile) {
        const int64_t first = tiles_.first(tile);
        with_height<kTileHeight>(tiles_.size_of(tile), [&](auto height) {
          multiply_tile<Format, height, vectors>(
              weights_ + first * kBlockKeys + first_page * height * kChunk, end_page - first_page,
              cell, fetch_ahead, {accumulator.sums[first] + column, accumulator.sums.stride}, true);
        });
      }
    };
    int64_t column = 0;
    for (; column + kVectors * kLanes <= cache_.padded_value_size(); column += kVectors * kLanes) {
      add_columns(column, std::integral_constant<int, kVectors>{});
    }
    for (; column < cache_.padded_value_size(); column += kLanes) {
      add_columns(column, std::integral_constant<int, 1>{});
    }
  }

  const KvCache cache_;
  const KeyWalk walk_;
  Lookahead lookahead_;
  Pages next_;
  const EvenSplit tiles_;
  int64_t first_keys_[kMaxQueryRows];
  int64_t end_keys_[kMaxQueryRows];
  float cap_;
  alignas(64) float scales_[2][kBlockKeys];  // Of the block's keys, and of its values.
  alignas(64) float scores_[kMaxQueryRows][kBlockKeys];
  alignas(64) Operand weights_[kMaxQueryRows * kBlockKeys];
  alignas(64) Operand queries_[kMaxQueryRows * kMaxHeadSize];
  alignas(64) Stored copies_[kBlockPages][kPageTokens * kMaxHeadSize];
};

}  // namespace ritorno::RITORNO_ISA
