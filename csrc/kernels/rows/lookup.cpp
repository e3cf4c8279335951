// output[row] = table[table_rows[row]][table_columns[row]], for a table of integers.
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct Arguments {
  LiveRows rows;
  Rows<const int32_t> table;
  const int32_t* table_rows;
  const int32_t* table_columns;
  const int32_t* unless;  // If there is one, rows that are not negative in it get `otherwise`.
  int64_t otherwise;
  int32_t* output;
  RITORNO_FIELDS(rows, table, table_rows, table_columns, unless, otherwise, output)
};

void look_up(const Arguments& arguments, int64_t row, const Worker&) {
  const int32_t value = arguments.table[arguments.table_rows[row]][arguments.table_columns[row]];
  arguments.output[row] =
      arguments.unless && arguments.unless[row] >= 0 ? arguments.otherwise : value;
}

}  // namespace

extern constinit const Kernel kLookup{
    "lookup", &kFieldType<Arguments>, {EachRow<Arguments, look_up>::stage}};

}  // namespace ritorno::RITORNO_ISA
