#include "kernel.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace ritorno {

// Each is kernels/table.cpp, compiled with that instruction set's flags.
// clang-format off
namespace portable { extern const InstructionSet kInstructionSet; }
namespace avx2 { extern const InstructionSet kInstructionSet; }
namespace avx512 { extern const InstructionSet kInstructionSet; }
namespace avx512_vnni { extern const InstructionSet kInstructionSet; }
namespace avx512_bf16 { extern const InstructionSet kInstructionSet; }
namespace avx512_bf16_emulated { extern const InstructionSet kInstructionSet; }
namespace neon { extern const InstructionSet kInstructionSet; }
namespace neon_dot { extern const InstructionSet kInstructionSet; }
namespace neon_bf16 { extern const InstructionSet kInstructionSet; }
// clang-format on

#ifdef __aarch64__
namespace {

struct ArmFeatures {
  bool byte_dot = false;
  bool bf16_dot = false;
};

[[maybe_unused]] ArmFeatures arm_features() {
#if defined(__linux__)
  constexpr unsigned long kAsimdDp = 1 << 20, kBf16 = 1 << 14;
  return {(getauxval(AT_HWCAP) & kAsimdDp) != 0, (getauxval(AT_HWCAP2) & kBf16) != 0};
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_BF16")};
#else
  return {};
#endif
}

}  // namespace
#endif

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(RITORNO_PORTABLE_ONLY)
#elif defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back(&avx512_bf16::kInstructionSet);
  }
  if (has_vnni) sets.push_back(&avx512_vnni::kInstructionSet);
  if (has_avx512) sets.push_back(&avx512::kInstructionSet);
  if (has_avx2) sets.push_back(&avx2::kInstructionSet);
#ifdef RITORNO_EMULATE_BF16
  if (has_avx512) sets.push_back(&avx512_bf16_emulated::kInstructionSet);
#endif
#elif defined(__aarch64__)
  const auto [byte_dot, bf16_dot] = arm_features();
  if (byte_dot && bf16_dot) sets.push_back(&neon_bf16::kInstructionSet);
  if (byte_dot) sets.push_back(&neon_dot::kInstructionSet);
  sets.push_back(&neon::kInstructionSet);
#endif
  sets.push_back(&portable::kInstructionSet);
  return sets;
}

}  // namespace ritorno
