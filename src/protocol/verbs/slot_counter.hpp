#pragma once

#include <atomic>
#include <cstdint>

namespace verbena {

/// How full a work queue is. As on a card, a slot is taken by posting and given back by polling.
/// take() runs under the engine's lock; give_back() runs on any thread that polls.
class SlotCounter {
 public:
  std::uint32_t used() const { return taken_ - given_back_.load(std::memory_order_relaxed); }
  void take() { ++taken_; }
  void give_back(std::uint32_t slots) { given_back_.fetch_add(slots, std::memory_order_relaxed); }

 private:
  std::uint32_t taken_ = 0;
  std::atomic<std::uint32_t> given_back_ = 0;
};

}  // namespace verbena
