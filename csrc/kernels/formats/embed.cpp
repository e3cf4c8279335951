// output[row] = the columns of a PackedMatrix that tokens[row] names, so tied weights exist once.
#include "kernels/matmul/strips.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const int32_t> tokens;
  int64_t tokens_per_row;
  PackedMatrix table;
  Rows<float> output;
  RITORNO_FIELDS(rows, tokens, tokens_per_row, table, output)
};

struct Column {
  int64_t panel;
  int v;
  int lane;
};

template <class Format>
const std::byte* step_at(const Layout<Format>& table, Column column, uint64_t step) {
  return table.step(column.panel, step / Format::kDepth,
                    step % Format::kDepth / (Format::kDepth / kPlanes));
}

template <class Format>
float weight_at(const Layout<Plain<Format>>& table, Column column, int64_t step) {
  const auto* cells =
      reinterpret_cast<const typename Format::Stored*>(step_at(table, column, step));
  return Format::widen(cells[column.v * kCell + Format::place(step % 2, column.lane)]);
}

float weight_at(const Layout<Packed12>& table, Column column, int64_t step) {
  const Shorts base = Shorts{} + uint16_t(table.side<Packed12::Side>(column.panel)->base);
  const Words cell = Packed12::cell(step_at(table, column, step), column.v, base);
  return BFloat16::decode(cell, step % 2)[column.lane];
}

float weight_at(const Layout<Float8>& table, Column column, int64_t step) {
  const float* scales =
      table.side<float>(column.panel) + step / kChunk / Float8::kGroupChunks * kPanelColumns;
  const Halves cell = Float8::cell(step_at(table, column, step), column.v);
  return Float8::Cells::decode(cell, step % 2)[column.lane] *
         scales[column.v * kLanes + column.lane];
}

template <int Bits, int GroupChunks>
float weight_at(const Layout<Integers<Bits, GroupChunks>>& table, Column column, int64_t step) {
  using Format = Integers<Bits, GroupChunks>;
  const uint32_t codes = load<uint32_t>(step_at(table, column, step) +
                                        Format::vector_offset(column.v) + 4 * column.lane);
  const uint32_t code = codes >> Format::shift(step % 4, column.v) & ((1 << Bits) - 1);
  const uint16_t* scales =
      table.template side<uint16_t>(column.panel) + step / Format::kDepth / GroupChunks * kCell;
  return int8_t(code - Format::kOffset) *
         BFloat16::widen(scales[BFloat16::place(column.v, column.lane)]);
}

template <IsCoded Format>
void read_column(const Layout<Format>& table, Column column, int64_t depth, float* output) {
  const float factor = table.template side<float>(column.panel)[column.v * kLanes + column.lane];
  const int32_t* order = table.order();
  for (int64_t first = 0; first < depth; first += 4) {
    const int64_t chunk = first / Format::kDepth, in_chunk = first % Format::kDepth;
    const uint32_t bytes = Format::bytes(Format::read(
        table.step(column.panel, chunk), table.plane_bytes, in_chunk / 2 + column.v))[column.lane];
    const Scaling scaling =
        Format::of({table.group_at(column.panel, chunk), column.v}, table.chunk_in_group(chunk),
                   in_chunk * Format::kSpans / Format::kDepth);
    for (int64_t step = first; step < std::min(first + 4, depth); ++step) {
      const uint8_t byte = bytes >> 8 * (step % 4);
      const float value = (Format::kIsSigned ? int8_t(byte) : byte) - Format::kOffset;
      output[order ? order[step] : step] =
          (value * scaling.scale[column.lane] + scaling.offset[column.lane]) * factor;
    }
  }
}

template <class Format>
void read_column(const Layout<Format>& table, Column column, int64_t depth, float* output) {
  // A whole chunk at a time, so that the places within it are constants.
  int64_t step = 0;
  for (; step + Format::kDepth <= depth; step += Format::kDepth) {
#pragma GCC unroll 16
    for (int at = 0; at < Format::kDepth; ++at)
      output[step + at] = weight_at(table, column, step + at);
  }
  for (; step < depth; ++step) output[step] = weight_at(table, column, step);
}

void restore_misses(const Layout<Packed12>& table, Column column, float* output) {
  const auto* miss = table.misses() + table.side<Packed12::Side>(column.panel)->first_miss;
  for (; miss->place != Packed12::kNoMoreMisses; ++miss) {
    if (int(miss->place % kPanelStep / 2) != column.v * kLanes + column.lane) continue;
    output[miss->place / kPanelStep * 2 + miss->place % 2] = BFloat16::widen(miss->bits);
  }
}

void embed_row(const Arguments& arguments, int64_t row, const Worker&) {
  const PackedMatrix& table = arguments.table;
  for (int64_t own = 0; own < arguments.tokens_per_row; ++own) {
    const int64_t token = std::min<int64_t>(arguments.tokens[row][own], table.columns - 1);
    const int64_t vector = table.vector_of(token);
    const Column column{vector / 2, int(vector % 2), table.lane_of(token)};
    float* output = arguments.output[row] + own * table.depth;
    with_weight_format(table.format, [&]<class Format>(Format) {
      const Layout<Format> layout(table);
      read_column(layout, column, table.depth, output);
      if constexpr (std::is_same_v<Format, Packed12>) restore_misses(layout, column, output);
    });
  }
}

}  // namespace

extern constinit const Kernel kEmbed{
    "embed", &kFieldType<Arguments>, {EachRow<Arguments, embed_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
