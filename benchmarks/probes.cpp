// The hardware's two limits, for benchmarks: how fast it reads memory, and how fast it multiplies.
#include "kernels/matmul/product.h"

namespace ritorno::RITORNO_ISA {
namespace {

struct ReadArguments {
  const std::byte* data;
  int64_t megabytes;
  int64_t streams;  // A power of two: parts of a run that are read side by side.
  RITORNO_FIELDS(data, megabytes, streams)
};

constexpr int64_t kMegabyte = 1 << 20;

Tiles open_read(const ReadArguments& arguments, int) { return {arguments.megabytes, true}; }

void read_memory(const ReadArguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  // An odd number of lines, so that the streams use different cache sets.
  const int64_t part = (end - begin) * kMegabyte / arguments.streams - 64;
  const std::byte* data = arguments.data + begin * kMegabyte;
  Words bits{};
  for (int64_t at = 0; at < part; at += 64) {
    for (int64_t stream = 0; stream < arguments.streams; ++stream) {
      prefetch(data + stream * part + at + 2048);
      bits |= load<Words>(data + stream * part + at);
    }
  }
  store(worker.workspace, bits);
}

struct MultiplyArguments {
  int64_t millions;  // Of multiply-adds, by the instruction that bfloat16 weights use.
  RITORNO_FIELDS(millions)
};

Tiles open_multiply(const MultiplyArguments& arguments, int) { return {arguments.millions, true}; }

#ifdef RITORNO_AMX
void multiply_registers(const MultiplyArguments&, int64_t begin, int64_t end,
                        const Worker& worker) {
  constexpr int kPerRound = AmxSums::kMostRows * kPanelColumns * 2 * kChunk;
  const uint16_t zeros[2 * kStagedChunk] = {};
  AmxSums sums;
  sums.start(AmxSums::kMostRows, nullptr);
  for (int64_t round = (end - begin) * 1'000'000 / kPerRound; round > 0; --round) {
    sums.add(zeros, zeros);
  }
  sums.finish(reinterpret_cast<float*>(worker.workspace));
}
#else
void multiply_registers(const MultiplyArguments&, int64_t begin, int64_t end,
                        const Worker& worker) {
#ifdef RITORNO_MMLA
  constexpr int kPerLane = 4;
#else
  constexpr int kPerLane = sizeof(float) / sizeof(BFloat16::Operand);
#endif
  Floats sums[kAccumulators], factor = broadcast(1.0f / float(end + 1));
  for (int at = 0; at < kAccumulators; ++at) sums[at] = broadcast(float(at));
  const int64_t rounds = (end - begin) * 1'000'000 / (kAccumulators * kLanes * kPerLane);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (Floats& sum : sums) {
#if defined(RITORNO_MMLA)
      sum = multiply_block(Words(factor), Words(factor), sum);
#elif defined(RITORNO_BF16_DOT)
      sum = dot_pairs(Words(factor), Words(factor), sum);
#else
      sum = multiply_add(sum, factor, factor);
#endif
    }
  }
  for (const Floats sum : sums) factor += sum;
  store(worker.workspace, factor);
}
#endif

}  // namespace

extern constinit const Kernel kReadProbe{
    "read_probe", &kFieldType<ReadArguments>, {kStage<ReadArguments, open_read, read_memory>}};
extern constinit const Kernel kMultiplyProbe{
    "multiply_probe",
    &kFieldType<MultiplyArguments>,
    {kStage<MultiplyArguments, open_multiply, multiply_registers>}};

}  // namespace ritorno::RITORNO_ISA
