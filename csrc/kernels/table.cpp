// Everything that one instruction set offers. A new kernel is a file and a name in each list here.
#include "kernels/kv_cache.h"
#include "kernels/packed_matrix.h"

#define RITORNO_QUOTE(name) #name
#define RITORNO_NAME_OF(name) RITORNO_QUOTE(name)

namespace ritorno::RITORNO_ISA {

extern const Kernel kLayerNorm, kScaleBytes, kScatter, kSegmentAttention, kCausalConv, kChecksum,
    kCombineExperts, kConcatenate, kEmbed, kGather, kGroupedLinear, kLinear, kLookup,
    kMultiplyProbe, kPack, kPack12, kQuantize, kPagedAttention, kReadProbe, kRmsNorm, kRopeAndCache,
    kRopeAngles, kRoute, kSample, kSelectiveScan;

namespace {

constexpr const Kernel* kKernels[] = {
    &kLinear,        &kRmsNorm,   &kRopeAndCache,  &kPagedAttention, &kCausalConv,
    &kSelectiveScan, &kRoute,     &kGroupedLinear, &kCombineExperts, &kConcatenate,
    &kSample,        &kLayerNorm, &kScaleBytes,    &kScatter,        &kSegmentAttention,
    &kGather,        &kEmbed,     &kLookup,        &kPack,           &kChecksum,
    &kRopeAngles,    &kReadProbe, &kMultiplyProbe, &kPack12,         &kQuantize};

int64_t packed_matrix_bytes(int64_t format, int64_t columns, int64_t depth, int64_t gated) {
  const PackedMatrix matrix{nullptr, format, columns, depth, gated};
  return with_weight_format(format,
                            [&]<class Format>(Format) { return Layout<Format>(matrix).bytes(); });
}

int64_t cache_block_bytes(int64_t format, int64_t block_size, int64_t heads, int64_t head_size) {
  const KvCache cache{nullptr, format, block_size, heads, head_size};
  return cache.block_elements() * stored_bytes(format);
}

}  // namespace

// Constant-initialised: no code of this instruction set may run before the processor is checked.
extern constinit const InstructionSet kInstructionSet{RITORNO_NAME_OF(RITORNO_ISA), kKernels,
                                                      packed_matrix_bytes, cache_block_bytes};

}  // namespace ritorno::RITORNO_ISA
