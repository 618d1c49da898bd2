#include "base/mutex.hpp"

#include <algorithm>

namespace verbena {
namespace {

/// Longer than a holder needs for a small message, and shorter than going to sleep.
constexpr Duration kSpin = 3us;
/// unlock() has no fence, so it can just miss a new sleeper, who must then wake by itself.
constexpr Duration kLongestSleep = 1ms;

}  // namespace

bool Mutex::wait(Duration timeout) {
  ++waiters_;
  const Instant start = std::chrono::steady_clock::now();
  bool is_taken = false;
  while (true) {
    const std::uint32_t holder = holder_.load(std::memory_order_relaxed);
    is_taken = holder == 0 && take();
    if (is_taken) break;
    const Duration waited = std::chrono::steady_clock::now() - start;
    if (waited >= timeout) break;
    if (waited < kSpin || holder == 0) continue;
    has_sleepers_ = true;
    wait_for_change(holder_, holder, std::min(timeout - waited, kLongestSleep));
  }
  --waiters_;
  return is_taken;
}

void Mutex::wake_sleepers() {
  has_sleepers_ = false;
  wake_all(holder_);
}

}  // namespace verbena
