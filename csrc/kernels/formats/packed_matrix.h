// A weight matrix as the kernels store it.
//
// Layout: [plane][panel][chunk][step], then each panel's side data, then any misses or order. A
// panel is two vectors of output columns; in a gated matrix, a vector of gate columns and the
// matching vector of up columns. A chunk's eight steps lie in eight planes, so that a walk along
// one panel is eight sequential streams. A core keeps more reads in flight that way than on one
// stream, and decoding is bound by little else. A coded format has its own number of planes.
#pragma once

#include "kernels/formats/coded_formats.h"

namespace ritorno::RITORNO_ISA {

struct PackedMatrix {
  void* data;
  FormatName format;
  int64_t columns;  // Outputs. A gated matrix stores twice as many.
  int64_t depth;
  int64_t gated;
  int64_t group;     // In a coded format, the steps that share fields. It is whole chunks.
  int64_t permuted;  // Whether it lists the input that each of its steps takes.
  RITORNO_FIELDS(data, format, columns, depth, gated, group, permuted)

  int64_t outputs_per_panel() const { return gated ? kLanes : kPanelColumns; }
  int64_t panels() const { return divide_up(columns, outputs_per_panel()); }

  // Twice its panel, plus 0 or 1. In a gated matrix the up columns follow the gate columns.
  int64_t vector_of(int64_t column) const {
    if (!gated) return column / kLanes;
    return column < columns ? column / kLanes * 2 : (column - columns) / kLanes * 2 + 1;
  }
  int lane_of(int64_t column) const { return column % columns % kLanes; }

  // The inverse of those two, or -1 for padding.
  int64_t column_at(int64_t vector, int lane) const {
    const int64_t output = (gated ? vector / 2 : vector) * kLanes + lane;
    return output < columns ? output + (gated ? vector % 2 * columns : 0) : -1;
  }
};

template <class Format>
struct Layout {
  std::byte* data;
  int64_t panels;
  int64_t chunks;
  int64_t plane_bytes;
  int64_t group;
  int64_t side_bytes;  // Of one panel.
  int64_t order_bytes;

  // Planes start 512 bytes apart modulo a page, or their lines would share cache sets.
  explicit Layout(const PackedMatrix& matrix)
      : data(static_cast<std::byte*>(matrix.data)),
        panels(matrix.panels()),
        chunks(divide_up(matrix.depth, Format::kDepth)),
        plane_bytes(round_up(panels * chunks * Format::kStepBytes, 4096) + 512),
        group(matrix.group),
        side_bytes(Format::side_bytes(IsCoded<Format> ? divide_up(matrix.depth, group) : chunks)),
        order_bytes(matrix.permuted * matrix.depth * sizeof(int32_t)) {}

  std::byte* step(int64_t panel, int64_t chunk, int plane = 0) const {
    return data + plane * plane_bytes + (panel * chunks + chunk) * Format::kStepBytes;
  }

  template <class T>
  T* side(int64_t panel) const {
    return reinterpret_cast<T*>(data + side_offset(panel));
  }

  Packed12::Miss* misses() const { return side<Packed12::Miss>(panels); }

  int32_t* order() const { return order_bytes ? side<int32_t>(panels) : nullptr; }

  int chunk_in_group(int64_t chunk) const { return chunk % (group / Format::kDepth); }

  std::byte* group_at(int64_t panel, int64_t chunk) const {
    return side<std::byte>(panel) + Format::kFactorBytes +
           chunk * Format::kDepth / group * Format::kGroupBytes;
  }

  // One weight in 512, and an end for each panel's list. With more, packing would save no time.
  int64_t most_misses() const {
    return std::is_same_v<Format, Packed12> ? panels * (chunks * kChunk * kPanelColumns / 512 + 2)
                                            : 0;
  }

  int64_t bytes() const {
    return round_up(side_offset(panels) + most_misses() * sizeof(Packed12::Miss) + order_bytes,
                    128);
  }

 private:
  int64_t side_offset(int64_t panel) const {
    return Format::kPlaneCount * plane_bytes + panel * side_bytes;
  }
};

}  // namespace ritorno::RITORNO_ISA
