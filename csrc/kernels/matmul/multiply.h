// The one register-tiled product, behind linear layers and both halves of attention.
//
// Layout: the left-hand side is [chunk][row][kChunk] operands; the right-hand side is cells,
// wherever the caller keeps them.
// Reduction order: each sum is a single chain along the reduction, in order, whatever the tile's
// shape. A product cut into several calls continues the chain, so the cuts change no bit.
#pragma once

#include <utility>

#include "kernels/formats/formats.h"
#ifdef RITORNO_MMLA
#include "simd/mmla.h"
#endif

namespace ritorno::RITORNO_ISA {

// `cell(chunk, pair, vector)` locates or loads the right-hand side; `fetch_ahead(chunk, pair)` asks
// for memory that the caller will need later. With `resume`, sums start from their stored values.
template <class Format, int Height, int Vectors, class Cell, class FetchAhead>
[[gnu::always_inline]] inline void multiply_tile(const typename Format::Operand* left,
                                                 int64_t chunks, Cell cell, FetchAhead fetch_ahead,
                                                 Rows<float> result, bool resume) {
  Floats sums[Height][Vectors];
#pragma GCC unroll 16
  for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
      sums[row][v] = resume ? load(result[row] + v * kLanes) : Floats{};
    }
  }

#ifdef RITORNO_MMLA
  if constexpr (Height > 1 && std::is_same_v<typename Format::Operand, uint16_t>) {
    regroup(sums);
    for (int64_t chunk = 0; chunk < chunks; ++chunk, left += Height * kChunk) {
#pragma GCC unroll 4
      for (int pair = 0; pair < kPairsPerChunk; pair += 2) {
        fetch_ahead(chunk, pair);
        fetch_ahead(chunk, pair + 1);
        add_blocks(
            sums, [=](int row) { return left + row * kChunk + 2 * pair; },
            [&](int half, int v) { return Format::pairs(cell(chunk, pair + half, v)); });
      }
    }
    regroup(sums);
    chunks = 0;  // None is left for the loop below.
  }
#endif
  for (int64_t chunk = 0; chunk < chunks; ++chunk, left += Height * kChunk) {
#pragma GCC unroll 8
    for (int pair = 0; pair < kPairsPerChunk; ++pair) {
      fetch_ahead(chunk, pair);
#ifdef RITORNO_BF16_DOT
      if constexpr (std::is_same_v<typename Format::Operand, uint16_t>) {
        Words right[Vectors];
#pragma GCC unroll 16
        for (int v = 0; v < Vectors; ++v) right[v] = Format::pairs(cell(chunk, pair, v));
#pragma GCC unroll 16
        for (int row = 0; row < Height; ++row) {
          const Words factors = Words{} + load<uint32_t>(left + row * kChunk + 2 * pair);
#pragma GCC unroll 16
          for (int v = 0; v < Vectors; ++v) {
            sums[row][v] = dot_pairs(factors, right[v], sums[row][v]);
          }
        }
        continue;
      }
#endif
      decltype(cell(chunk, pair, 0)) cells[Vectors];
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        // Makes the compiler load a cell twice, where keeping it in a register would spill a sum.
        asm volatile("" ::: "memory");
        Floats right[Vectors];
#pragma GCC unroll 16
        for (int v = 0; v < Vectors; ++v) {
          if (half == 0 || std::is_pointer_v<decltype(cell(chunk, pair, 0))>)
            cells[v] = cell(chunk, pair, v);
          right[v] = Format::decode(cells[v], half);
        }
#pragma GCC unroll 16
        for (int row = 0; row < Height; ++row) {
          const Floats factor = broadcast(left[row * kChunk + 2 * pair + half]);
#pragma GCC unroll 16
          for (int v = 0; v < Vectors; ++v) add_product(sums[row][v], factor, right[v]);
        }
      }
    }
  }

#pragma GCC unroll 16
  for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) store(result[row] + v * kLanes, sums[row][v]);
  }
}

// Calls `function` with a height from 1 to Most as a compile-time constant.
template <int Most, class Function>
inline void with_height(int64_t height, Function function) {
  if constexpr (Most > 1) {
    if (height < Most) return with_height<Most - 1>(height, function);
  }
  function(std::integral_constant<int, Most>{});
}

// `total` items cut into as few parts of at most `most` as will do. Their sizes differ by one at
// most, since a short tile has too few chains of sums to keep the multipliers busy.
struct EvenSplit {
  int64_t total;
  int64_t count;
  int64_t least;
  int64_t larger_parts;  // They come first.

  EvenSplit(int64_t total, int64_t most)
      : total(total),
        count(divide_up(total, most)),
        least(total ? total / count : 0),
        larger_parts(total - least * count) {}

  int64_t first(int64_t part) const { return part * least + std::min(part, larger_parts); }
  int64_t size_of(int64_t part) const { return least + (part < larger_parts); }
};

// Writes `height` rows of `depth` scaled values as a left-hand side tile, padded with zeros. It
// reads the rows side by side, so that the tile is written in order.
template <int Chunk = kChunk, class Operand, class Row>
inline void pack_tile(Operand* tile, int64_t height, int64_t depth, float scale, Row row_at) {
  for (int64_t first = 0; first < depth; first += Chunk) {
    for (int64_t row = 0; row < height; ++row, tile += Chunk) {
      for (int at = 0; at < Chunk; at += kLanes) {
        store_operand(tile + at, load_first(row_at(row) + first + at, depth - first - at) * scale);
      }
    }
  }
}

}  // namespace ritorno::RITORNO_ISA
