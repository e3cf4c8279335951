#include "channel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>

#include "spin.h"

namespace ritorno {
namespace {

constexpr int64_t kPartBytes = int64_t{1} << 36;  // Only the pages that are written take memory.
constexpr uint64_t kLeastMappedBytes = 1 << 20;
// Ranks that share a layer are seldom further apart. A stage waits for far longer, and sleeps.
constexpr auto kSpinTime = std::chrono::microseconds(2000);
constexpr auto kSleepTime = std::chrono::microseconds(50);

}  // namespace

Channel::Channel(int rank, int size, int file, double timeout_seconds, Transport transport)
    : rank_(rank),
      size_(size),
      file_(fcntl(file, F_DUPFD_CLOEXEC, 0)),
      timeout_seconds_(timeout_seconds),
      transport_(std::move(transport)),
      mappings_(1 + 2 * size),
      messages_(size) {
  if (ftruncate(file_, mappings_.size() * kPartBytes) != 0) fail(Failure::kNoMemory);
  progress_ = reinterpret_cast<Progress*>(mapped(0, size * sizeof(Progress)));
}

Channel::~Channel() {
  for (const auto mapping : mappings_) munmap(mapping.data(), mapping.size());
  close(file_);
}

void Channel::begin(const int64_t* counts, int64_t unit_bytes) {
  ++exchanges_;
  total_bytes_ = 0;
  for (int rank = 0; rank < size_ && !is_broken(); ++rank) {
    const int64_t bytes = counts[rank] * unit_bytes;
    std::byte* const start = mapped(1 + 2 * rank + exchanges_ % 2, bytes);
    messages_[rank] = {start, start ? std::size_t(bytes) : 0};
    total_bytes_ += bytes;
  }
}

void Channel::exchange() {
  if (is_broken()) return;
  if (transport_) {
    if (!transport_(messages_)) fail(Failure::kTransport);
    return;
  }
  progress_[rank_].total_bytes[exchanges_ % 2] = total_bytes_;
  progress_[rank_].exchanges.store(exchanges_, std::memory_order_release);
  for (const Progress& other : std::span(progress_, size_)) {
    wait_for(other);
    if (!is_broken() && other.total_bytes[exchanges_ % 2] != total_bytes_)
      fail(Failure::kOutOfStep);
  }
}

void Channel::fail(Failure cause) {
  Failure none = Failure::kNone;
  failure_.compare_exchange_strong(none, cause);
}

std::byte* Channel::mapped(int part, int64_t bytes) {
  auto& mapping = mappings_[part];
  if (std::size_t(bytes) <= mapping.size()) return mapping.data();
  munmap(mapping.data(), mapping.size());
  mapping = {};
  const std::size_t length = std::bit_ceil(std::max<uint64_t>(bytes, kLeastMappedBytes));
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file_, part * kPartBytes);
  if (start == MAP_FAILED) {
    fail(Failure::kNoMemory);
  } else {
    mapping = {static_cast<std::byte*>(start), length};
  }
  return mapping.data();
}

void Channel::wait_for(const Progress& other) {
  const auto is_over = [&] {
    return other.exchanges.load(std::memory_order_acquire) >= exchanges_ || is_broken();
  };
  if (spin_until(is_over, kSpinTime)) return;
  // It counts its sleeps and reads no clock, since all the ranks may be suspended together.
  const double most_sleeps = std::chrono::duration<double>(timeout_seconds_) / kSleepTime;
  for (int64_t sleeps = 0; !is_over(); ++sleeps) {
    if (sleeps > most_sleeps) fail(Failure::kTimedOut);
    std::this_thread::sleep_for(kSleepTime);
  }
}

}  // namespace ritorno
