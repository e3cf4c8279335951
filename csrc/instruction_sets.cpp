#include "kernel.h"

namespace ritorno {

// Each is kernels/table.cpp, compiled with that instruction set's flags.
// clang-format off
namespace portable { extern const InstructionSet kInstructionSet; }
namespace avx2 { extern const InstructionSet kInstructionSet; }
namespace avx512 { extern const InstructionSet kInstructionSet; }
namespace avx512_bf16 { extern const InstructionSet kInstructionSet; }
namespace avx512_bf16_emulated { extern const InstructionSet kInstructionSet; }
// clang-format on

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back(&avx512_bf16::kInstructionSet);
  }
  if (has_avx512) sets.push_back(&avx512::kInstructionSet);
  if (has_avx2) sets.push_back(&avx2::kInstructionSet);
#ifdef RITORNO_EMULATE_BF16
  if (has_avx512) sets.push_back(&avx512_bf16_emulated::kInstructionSet);
#endif
#endif
  sets.push_back(&portable::kInstructionSet);
  return sets;
}

}  // namespace ritorno
