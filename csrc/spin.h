// How a thread waits for another that should be done soon.
#pragma once

#include <chrono>
#include <thread>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ritorno {

// Returns whether `ready` came true within about so long.
template <class Condition>
bool spin_until(Condition ready, std::chrono::microseconds most) {
  // Covers the usual wait for a stage's last tile. After that the core is offered to other threads.
  constexpr int kPausesPerYield = 256;
  const auto deadline = std::chrono::steady_clock::now() + most;
  do {
    for (int spin = 0; spin < kPausesPerYield; ++spin) {
      if (ready()) return true;
#ifdef __x86_64__
      _mm_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace ritorno
