// output = activation(input) * factor * scale + addend, where the factor and the addend are
// optional. These are the steps of a product's epilogue, so fusing them into one changes no bit.
#include "kernels/rows/activations.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> input;
  Activation activation;
  Rows<const float> factor;
  int64_t factor_per_group;  // Whether a group has one factor for all its columns.
  double scale;
  Rows<const float> addend;
  Rows<float> output;
  int64_t groups;
  int64_t group_width;
  int64_t group_stride;  // Of the input and the factor. The output's groups are side by side.
  RITORNO_FIELDS(rows, input, activation, factor, factor_per_group, scale, addend, output, groups,
                 group_width, group_stride)
};

void compute_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t width = arguments.group_width;
  const float* factor = arguments.factor.data ? arguments.factor[row] : nullptr;
  const float* addend = arguments.addend.data ? arguments.addend[row] : nullptr;
  with_activation(arguments.activation, [&](auto activate) {
    for (int64_t group = 0; group < arguments.groups; ++group) {
      for (int64_t at = 0; at < width; at += kLanes) {
        const int64_t from = group * arguments.group_stride + at, to = group * width + at;
        const int64_t left = width - at;
        Floats value = activate(load_first(arguments.input[row] + from, left));
        if (factor) {
          value *= arguments.factor_per_group ? broadcast(factor[group])
                                              : load_first(factor + from, left);
        }
        value *= float(arguments.scale);
        if (addend) value += load_first(addend + to, left);
        store_first(arguments.output[row] + to, value, left);
      }
    }
  });
}

}  // namespace

extern constinit const Kernel kElementwise{
    "elementwise", &kFieldType<Arguments>, {EachRow<Arguments, compute_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
