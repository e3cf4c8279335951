// Runs launch lists in one parallel region.
//
// There is no barrier. Workers claim the open stage's tiles, and whoever finishes the last one
// opens the next stage, so a worker that is asleep or descheduled between tiles delays nobody.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "kernel.h"

namespace ritorno {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // The caller is worker 0. `seconds`, unless null, receives each launch's duration.
  void run(std::span<const Launch* const> launches, double* seconds = nullptr);

 private:
  struct alignas(4096) Workspace {
    std::byte bytes[kWorkspaceBytes];
  };

  Worker worker(int index) const { return {index, workspaces_[index].bytes}; }
  void serve(int index);
  void stop_workers();
  bool run_some_tiles(const Worker& worker);
  void open_next_stage(const Worker& worker);
  void end_launch();
  template <class Condition>
  void wait_until(Condition ready);
  void wake_sleepers();

  const int threads_;
  std::unique_ptr<Workspace[]> workspaces_;
  std::vector<std::thread> workers_;
  std::mutex one_run_at_a_time_;

  // Written only while no tile is claimed, and read only by a worker that holds a claim.
  std::span<const Launch* const> launches_;
  std::size_t launch_index_ = 0;
  std::size_t next_stage_ = 0;
  const Stage* stage_ = nullptr;
  const void* arguments_ = nullptr;
  int64_t tile_count_ = 0;
  double* seconds_ = nullptr;
  std::chrono::steady_clock::time_point launch_start_;

  // Twice the number of unclaimed tiles, plus one if they may be claimed in runs.
  alignas(64) std::atomic<int64_t> offer_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<bool> running_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace ritorno
