// Runs launch lists in one parallel region.
//
// There is no barrier. Workers claim the open stage's tiles, and whoever finishes the last one
// opens the next stage, so a worker that is asleep or descheduled between tiles delays nobody.
//
// On several NUMA nodes each worker stays on one, and each node has its own share of a stage's
// tiles: the same part of a matrix every time, which kernels/formats/place.cpp put in that node's
// memory.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "kernel.h"

namespace ritorno {

using Cores = std::vector<int>;

struct StageTimes {
  const char* kernel;
  bool claim_in_runs;
  double open_seconds;
  std::vector<double> tile_seconds;
};

class ThreadPool {
 public:
  // The threads are dealt to the nodes by their numbers of cores. With none they run anywhere.
  explicit ThreadPool(int threads, const std::vector<Cores>& nodes = {});
  ~ThreadPool();

  int threads() const { return threads_; }

  // The caller is worker 0. `seconds`, unless null, receives each launch's duration.
  void run(std::span<const Launch* const> launches, double* seconds = nullptr);

  // Runs each tile alone on the caller, cut as for all the threads, to show how work would split.
  std::vector<StageTimes> time_tiles(std::span<const Launch* const> launches);

 private:
  struct Node {
    Cores cores;  // Empty if its workers may run anywhere.
    int first_worker = 0, workers = 0;
    int64_t end_tile = 0;  // Of its share. It is written and read as `stage_` is.
    // The share's unclaimed tiles times kOneTile, plus the flags of thread_pool.cpp.
    alignas(64) std::atomic<int64_t> offer{0};
  };

  struct alignas(4096) Workspace {
    std::byte bytes[kWorkspaceBytes];
  };

  Worker worker(int index) const { return {index, workspaces_[index].bytes, threads_}; }
  void serve(int index, Node& home);
  void stop_workers();
  bool has_tiles_for(const Node& home) const;
  bool run_some_tiles(const Worker& worker, const Node& home);
  bool run_tiles_of(Node& node, const Worker& worker, bool is_home);
  void offer(Tiles tiles);
  void open_next_stage(const Worker& worker);
  void end_launch();
  template <class Condition>
  void wait_until(Condition ready);
  void wake_sleepers();

  const int threads_;
  std::unique_ptr<Workspace[]> workspaces_;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::vector<std::thread> workers_;
  std::mutex one_run_at_a_time_;

  // Written only while no tile is claimed, and read only by a worker that holds a claim.
  std::span<const Launch* const> launches_;
  std::size_t launch_index_ = 0;
  std::size_t next_stage_ = 0;
  const Stage* stage_ = nullptr;
  const void* arguments_ = nullptr;
  double* seconds_ = nullptr;
  std::chrono::steady_clock::time_point launch_start_;

  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<bool> running_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace ritorno
