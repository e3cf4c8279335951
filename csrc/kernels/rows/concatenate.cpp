// output[row] = a group of left[row], then a group of right[row], for each group in turn.
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const float> left;
  int64_t left_width;
  Rows<const float> right;
  int64_t right_width;
  int64_t groups;
  Rows<float> output;
  RITORNO_FIELDS(rows, left, left_width, right, right_width, groups, output)
};

void join_row(const Arguments& arguments, int64_t row, const Worker&) {
  const int64_t left = arguments.left_width, right = arguments.right_width;
  float* output = arguments.output[row];
  for (int64_t group = 0; group < arguments.groups; ++group) {
    output = std::copy_n(arguments.left[row] + group * left, left, output);
    output = std::copy_n(arguments.right[row] + group * right, right, output);
  }
}

}  // namespace

extern constinit const Kernel kConcatenate{
    "concatenate", &kFieldType<Arguments>, {EachRow<Arguments, join_row>::stage}};

}  // namespace ritorno::RITORNO_ISA
