// One rank's end of a connection among some ranks. In an exchange each writes one message, and can
// then read all the others'.
//
// The messages lie in one sparse file in memory. Ranks on one host map the same file, and need only
// wait for each other. Otherwise each has a file of its own, and a transport copies between them.
// Exchanges take two sets of messages in turn, so none is rewritten while a slow rank still reads.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace ritorno {

class Channel {
 public:
  enum class Failure { kNone, kClosed, kTimedOut, kOutOfStep, kNoMemory, kTransport };
  using Messages = std::vector<std::span<std::byte>>;
  // Sends this rank's message and fills the others. Returns whether it could.
  using Transport = std::function<bool(const Messages&)>;

  // It keeps a descriptor of its own for `file`, which must start empty.
  Channel(int rank, int size, int file, double timeout_seconds, Transport transport = {});
  Channel(const Channel&) = delete;
  ~Channel();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Starts an exchange, in which each rank writes its count times `unit_bytes`.
  void begin(const int64_t* counts, int64_t unit_bytes);
  // Publishes this rank's message, and waits for the others.
  void exchange();
  std::byte* message(int rank) const { return messages_[rank].data(); }

  // After a failure nothing waits, and no message may be touched.
  Failure failure() const { return failure_; }
  bool is_broken() const { return failure_ != Failure::kNone; }
  // Any thread may call it.
  void fail(Failure cause);

 private:
  struct alignas(128) Progress {
    std::atomic<int64_t> exchanges;
    int64_t total_bytes[2];  // As this rank counts them, for each set of messages.
  };

  std::byte* mapped(int part, int64_t bytes);
  void wait_for(const Progress& other);

  const int rank_, size_, file_;
  const double timeout_seconds_;
  const Transport transport_;
  std::vector<std::span<std::byte>> mappings_;  // Each rank's progress, and then the messages.
  Messages messages_;
  Progress* progress_ = nullptr;
  int64_t exchanges_ = 0, total_bytes_ = 0;
  std::atomic<Failure> failure_{Failure::kNone};
};

}  // namespace ritorno
