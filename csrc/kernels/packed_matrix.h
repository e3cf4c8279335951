// A weight matrix as the kernels store it.
//
// Layout: [pair of a chunk][panel][chunk][2 cells]. A panel is two vectors of output columns; in a
// gated matrix, a vector of gate columns and the matching vector of up columns. The outer dimension
// makes eight planes, so that a walk along one panel is eight sequential streams. A core keeps more
// reads in flight that way than on one stream, and decoding is bound by little else.
#pragma once

#include "kernels/formats.h"

namespace ritorno::RITORNO_ISA {

inline constexpr int kPanelColumns = 2 * kLanes;
inline constexpr int kPanelStep = 2 * kCell;  // A panel's elements per chunk and plane.

struct PackedMatrix {
  void* data;
  int64_t format;
  int64_t columns;  // Outputs. A gated matrix stores twice as many.
  int64_t depth;
  int64_t gated;

  int64_t chunks() const { return divide_up(depth, kChunk); }
  int64_t outputs_per_panel() const { return gated ? kLanes : kPanelColumns; }
  int64_t panels() const { return divide_up(columns, outputs_per_panel()); }
  int64_t panel_elements() const { return chunks() * kPanelStep; }

  // Planes start 512 bytes apart modulo a page, or their lines would share cache sets.
  int64_t plane_elements() const {
    const int64_t size = stored_bytes(format);
    return (round_up(panels() * panel_elements() * size, 4096) + 512) / size;
  }

  // Where the cells of a column begin. In a gated matrix the up columns follow the gate columns.
  int64_t column_cell(int64_t column) const {
    const int64_t vector = !gated             ? column / kLanes
                           : column < columns ? column / kLanes * 2
                                              : (column - columns) / kLanes * 2 + 1;
    return vector / 2 * panel_elements() + vector % 2 * kCell;
  }

  int column_lane(int64_t column) const { return column % columns % kLanes; }
};

}  // namespace ritorno::RITORNO_ISA
