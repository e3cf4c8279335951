#include "thread_pool.h"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ritorno {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two steps of a busy engine, so that workers stay awake under load.
constexpr auto kSpinTime = std::chrono::microseconds(1000);
// Covers the usual wait for a stage's last tile. After that the core is offered to other threads.
constexpr int kPausesPerYield = 256;

void pause() {
#ifdef __x86_64__
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Subnormal operands cost over a hundred cycles each on some processors.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads), workspaces_(new Workspace[threads]) {
  try {
    for (int index = 1; index < threads; ++index) {
      workers_.emplace_back([this, index] { serve(index); });
    }
  } catch (...) {
    stop_workers();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop_workers(); }

void ThreadPool::stop_workers() {
  stopping_ = true;
  wake_sleepers();
  for (std::thread& thread : workers_) thread.join();
}

void ThreadPool::run(std::span<const Launch* const> launches, double* seconds) {
  const std::lock_guard lock(one_run_at_a_time_);
  [[maybe_unused]] const FlushSubnormals flush;
  const Worker self = worker(0);
  launches_ = launches;
  launch_index_ = next_stage_ = 0;
  seconds_ = seconds;
  launch_start_ = Clock::now();
  running_ = true;
  open_next_stage(self);
  while (running_) {
    if (!run_some_tiles(self)) wait_until([this] { return offer_ > 1 || !running_; });
  }
}

void ThreadPool::serve(int index) {
  [[maybe_unused]] const FlushSubnormals flush;
  const Worker self = worker(index);
  while (!stopping_) {
    if (!run_some_tiles(self)) wait_until([this] { return offer_ > 1 || stopping_; });
  }
}

bool ThreadPool::run_some_tiles(const Worker& worker) {
  int64_t offer = offer_.load(std::memory_order_relaxed);
  int64_t claimed;
  do {
    if (offer <= 1) return false;
    // Runs shrink as the stage drains, so that all workers end together. Each starts on cold
    // memory, so they are long: two thirds of a fair share of what is left.
    claimed = offer & 1 ? std::max<int64_t>(1, offer / (3 * threads_)) : 1;
  } while (!offer_.compare_exchange_weak(offer, offer - 2 * claimed, std::memory_order_acquire));

  const int64_t begin = tile_count_ - offer / 2;
  stage_->run(arguments_, begin, begin + claimed, worker);
  if (unfinished_.fetch_sub(claimed, std::memory_order_acq_rel) == claimed) open_next_stage(worker);
  return true;
}

void ThreadPool::open_next_stage(const Worker& worker) {
  while (launch_index_ < launches_.size()) {
    const Launch& launch = *launches_[launch_index_];
    const auto& stages = launch.kernel->stages;
    if (next_stage_ == stages.size() || !stages[next_stage_].open) {
      end_launch();
      continue;
    }
    stage_ = &stages[next_stage_++];
    arguments_ = launch.arguments.data();
    const Tiles tiles = stage_->open(arguments_, threads_);
    if (tiles.count == 1) stage_->run(arguments_, 0, 1, worker);
    if (tiles.count <= 1) continue;
    tile_count_ = tiles.count;
    unfinished_.store(tiles.count, std::memory_order_relaxed);
    offer_ = 2 * tiles.count + tiles.claim_in_runs;
    wake_sleepers();
    return;
  }
  running_ = false;
  wake_sleepers();
}

void ThreadPool::end_launch() {
  if (seconds_) {
    const auto now = Clock::now();
    seconds_[launch_index_] = std::chrono::duration<double>(now - launch_start_).count();
    launch_start_ = now;
  }
  ++launch_index_;
  next_stage_ = 0;
}

template <class Condition>
void ThreadPool::wait_until(Condition ready) {
  const auto deadline = Clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kPausesPerYield; ++spin) {
      if (ready()) return;
      pause();
    }
    std::this_thread::yield();
  } while (Clock::now() < deadline);

  std::unique_lock lock(sleep_mutex_);
  ++sleepers_;
  wake_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::wake_sleepers() {
  if (sleepers_ == 0) return;
  // Taking the lock waits out a sleeper that has tested its condition but is not yet asleep.
  const std::lock_guard lock(sleep_mutex_);
  wake_.notify_all();
}

}  // namespace ritorno
