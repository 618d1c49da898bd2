#pragma once

#include <atomic>
#include <cstdint>

namespace verbena {

/// How full a work queue is. As on a card, a slot is taken by posting and freed by polling.
class SlotCounter {
 public:
  /// `is_shared`: its completions go to several CQs, as an SRQ's may.
  explicit SlotCounter(bool is_shared = false) : is_shared_{is_shared} {}

  /// Of the `posted` requests that there have ever been.
  std::uint32_t used(std::uint64_t posted) const {
    return static_cast<std::uint32_t>(posted) - polled_.load(std::memory_order_acquire) -
           discarded_.load(std::memory_order_acquire);
  }

  /// From the thread that is polling the CQ.
  void free_polled(std::uint32_t slots) {
    if (is_shared_) return free_discarded(slots);
    polled_.store(polled_.load(std::memory_order_relaxed) + slots, std::memory_order_release);
  }
  /// From any thread, for requests that the program will never see complete.
  void free_discarded(std::uint32_t slots) {
    discarded_.fetch_add(slots, std::memory_order_release);
  }

 private:
  std::atomic<std::uint32_t> polled_ = 0;
  std::atomic<std::uint32_t> discarded_ = 0;
  bool is_shared_;
};

}  // namespace verbena
