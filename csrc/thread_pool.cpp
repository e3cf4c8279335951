#include "thread_pool.h"

#include <algorithm>

#include "spin.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif
#ifdef __linux__
#include <sched.h>
#endif

namespace ritorno {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two steps of a busy engine, so that workers stay awake under load.
constexpr auto kSpinTime = std::chrono::microseconds(1000);

constexpr int64_t kInRuns = 1, kStaysOnNode = 2, kOneTile = 4;

bool may_claim(int64_t offer, bool is_home) {
  return offer >= kOneTile && (is_home || !(offer & kStaysOnNode));
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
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

// Keeps this thread on the given cores, if there are any. Failing to costs only speed.
class StayOn {
#ifdef __linux__
 public:
  explicit StayOn(const Cores& cores) {
    if (cores.empty() || sched_getaffinity(0, sizeof saved_, &saved_) != 0) return;
    cpu_set_t wanted{};
    for (const int core : cores) CPU_SET(core, &wanted);
    is_changed_ = sched_setaffinity(0, sizeof wanted, &wanted) == 0;
  }
  ~StayOn() {
    if (is_changed_) sched_setaffinity(0, sizeof saved_, &saved_);
  }

 private:
  cpu_set_t saved_;
  bool is_changed_ = false;
#else
 public:
  explicit StayOn(const Cores&) {}
#endif
};

}  // namespace

ThreadPool::ThreadPool(int threads, const std::vector<Cores>& nodes)
    : threads_(threads), workspaces_(new Workspace[threads]) {
  const auto add_node = [this](const Cores& cores, int first, int end) {
    if (end > first) nodes_.emplace_back(new Node{cores, first, end - first});
  };
  int64_t all_cores = 0, cores_before = 0;
  for (const Cores& cores : nodes) all_cores += cores.size();
  if (!all_cores) {
    add_node({}, 0, threads);
  } else {
    for (const Cores& cores : nodes) {
      const int first = threads * cores_before / all_cores;
      cores_before += cores.size();
      add_node(cores, first, threads * cores_before / all_cores);
    }
  }
  try {
    for (const auto& node : nodes_) {
      const int end = node->first_worker + node->workers;
      for (int index = std::max(node->first_worker, 1); index < end; ++index) {
        workers_.emplace_back([this, index, home = node.get()] { serve(index, *home); });
      }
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
  const Node& home = *nodes_[0];
  const StayOn stay(home.cores);
  const Worker self = worker(0);
  launches_ = launches;
  launch_index_ = next_stage_ = 0;
  seconds_ = seconds;
  launch_start_ = Clock::now();
  running_ = true;
  open_next_stage(self);
  while (running_) {
    if (!run_some_tiles(self, home)) wait_until([&] { return has_tiles_for(home) || !running_; });
  }
}

std::vector<StageTimes> ThreadPool::time_tiles(std::span<const Launch* const> launches) {
  const std::lock_guard lock(one_run_at_a_time_);
  [[maybe_unused]] const FlushSubnormals flush;
  std::vector<StageTimes> stages;
  for (const Launch* launch : launches) {
    for (const Stage& stage : launch->kernel->stages) {
      if (!stage.open) break;
      auto start = Clock::now();
      const Tiles tiles = stage.open(launch->arguments.data(), threads_);
      stages.push_back({launch->kernel->name, tiles.claim_in_runs, seconds_since(start), {}});
      for (int64_t tile = 0; tile < tiles.count; ++tile) {
        start = Clock::now();
        stage.run(launch->arguments.data(), tile, tile + 1, worker(0));
        stages.back().tile_seconds.push_back(seconds_since(start));
      }
    }
  }
  return stages;
}

void ThreadPool::serve(int index, Node& home) {
  [[maybe_unused]] const FlushSubnormals flush;
  const StayOn stay(home.cores);
  const Worker self = worker(index);
  while (!stopping_) {
    if (!run_some_tiles(self, home)) wait_until([&] { return has_tiles_for(home) || stopping_; });
  }
}

bool ThreadPool::has_tiles_for(const Node& home) const {
  return std::ranges::any_of(
      nodes_, [&](const auto& node) { return may_claim(node->offer, node.get() == &home); });
}

bool ThreadPool::run_some_tiles(const Worker& worker, const Node& home) {
  for (const bool at_home : {true, false}) {
    for (const auto& node : nodes_) {
      if ((node.get() == &home) == at_home && run_tiles_of(*node, worker, at_home)) return true;
    }
  }
  return false;
}

bool ThreadPool::run_tiles_of(Node& node, const Worker& worker, bool is_home) {
  int64_t offer = node.offer.load(std::memory_order_relaxed);
  int64_t claimed;
  do {
    if (!may_claim(offer, is_home)) return false;
    // Runs shrink as the share drains, so that all workers end together. Each starts on cold
    // memory, so they are long: two thirds of a fair part of what is left. Another node's memory is
    // slow, so a helper takes less.
    const int sharers = is_home ? node.workers : 2 * threads_;
    claimed = offer & kInRuns ? std::max<int64_t>(1, offer / kOneTile * 2 / (3 * sharers)) : 1;
  } while (!node.offer.compare_exchange_weak(offer, offer - kOneTile * claimed,
                                             std::memory_order_acquire));

  const int64_t begin = node.end_tile - offer / kOneTile;
  stage_->run(arguments_, begin, begin + claimed, worker);
  if (unfinished_.fetch_sub(claimed, std::memory_order_acq_rel) == claimed) open_next_stage(worker);
  return true;
}

// Once the last tiles are on offer the next stage may open, so an empty share is left alone.
void ThreadPool::offer(Tiles tiles) {
  unfinished_.store(tiles.count, std::memory_order_relaxed);
  const int64_t flags = kInRuns * tiles.claim_in_runs + kStaysOnNode * tiles.stay_on_node;
  int64_t begin = 0;
  for (const auto& node : nodes_) {
    const int64_t end = tiles.count * (node->first_worker + node->workers) / threads_;
    if (end == begin) continue;
    node->end_tile = end;
    node->offer = kOneTile * (end - begin) + flags;
    begin = end;
  }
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
    offer(tiles);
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
  if (spin_until(ready, kSpinTime)) return;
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
