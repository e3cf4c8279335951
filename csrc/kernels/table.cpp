// Everything that one instruction set offers.
#include "kernels/attention/kv_cache.h"
#include "kernels/formats/packed_matrix.h"

#define RITORNO_QUOTE(name) #name
#define RITORNO_NAME_OF(name) RITORNO_QUOTE(name)

// A new kernel is a file of its own, and a name in the first list.
#define RITORNO_BASE_KERNELS                                                                    \
  kAllGather, kBlendRows, kCausalConv, kChecksum, kClamp, kClampedGlu, kCombineExperts,         \
      kConcatenate, kDeltaRule, kElementwise, kEmbed, kGather, kGatherOwned, kGroupDots,        \
      kHashNgrams, kLayerNorm, kLookup, kLowRank, kMixStreams, kOwnIndices, kPack, kPack12,     \
      kPackCodes, kPagedAttention, kPlace, kPoolGroups, kPoolRows, kPositionScales, kQuantize,  \
      kRecentAttention, kRmsNorm, kRopeAndCache, kRopeAngles, kRoute, kSample, kScaleBytes,     \
      kScatter, kSegmentAttention, kSelectiveScan, kSelectKeys, kSinkhorn, kSpread, kTableRows, \
      kTurnPairs
#ifdef RITORNO_PROBES
#define RITORNO_PRODUCT_KERNELS kGroupedLinear, kLinear, kMultiplyProbe, kReadProbe
#else
#define RITORNO_PRODUCT_KERNELS kGroupedLinear, kLinear
#endif

namespace ritorno::RITORNO_BASE {
extern const Kernel RITORNO_BASE_KERNELS;
}

namespace ritorno::RITORNO_ISA {

using namespace ritorno::RITORNO_BASE;
extern const Kernel RITORNO_PRODUCT_KERNELS;

namespace {

template <const Kernel&... Kernels>
constexpr const Kernel* kAddresses[sizeof...(Kernels)] = {&Kernels...};

int64_t matrix_bytes(const void* arguments) {
  const auto& matrix = *static_cast<const PackedMatrix*>(arguments);
  return with_weight_format(matrix.format,
                            [&]<class Format>(Format) { return Layout<Format>(matrix).bytes(); });
}

int64_t cache_block_bytes(const void* arguments) {
  const auto& cache = *static_cast<const KvCache*>(arguments);
  return with_cache_format(cache.format, [&]<class Format>(Format) {
    return cache.block_elements() * sizeof(typename Format::Stored);
  });
}

constexpr Sizer kSizers[] = {{"matrix", &kFieldType<PackedMatrix>, matrix_bytes},
                             {"cache_block", &kFieldType<KvCache>, cache_block_bytes}};

}  // namespace

// Constant-initialised: no code of this instruction set may run before the processor is checked.
extern constinit const InstructionSet kInstructionSet{
    RITORNO_NAME_OF(RITORNO_ISA),
    RITORNO_NAME_OF(RITORNO_BASE),
    kAddresses<RITORNO_BASE_KERNELS, RITORNO_PRODUCT_KERNELS>,
    kMultipliesPerByte * (kHasPairDot ? 1.5 : 1),
    kPacksByDefault,
    kSizers};

}  // namespace ritorno::RITORNO_ISA
