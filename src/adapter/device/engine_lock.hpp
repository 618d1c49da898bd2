#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/time.hpp"

namespace verbena {

/// A mutex that spinning threads cannot hog: try_lock() fails while anyone waits.
class EngineLock {
 public:
  bool try_lock() {
    if (waiters_.load(std::memory_order_relaxed) != 0 || !mutex_.try_lock()) return false;
    set_holder(std::this_thread::get_id());
    return true;
  }

  void lock() {
    if (!try_lock()) wait_for([this] { return mutex_.lock(), true; });
  }

  /// For code that may have interrupted the holder. Then it fails at once.
  bool lock_within(Duration patience) {
    if (holder_.load(std::memory_order_relaxed) == std::this_thread::get_id()) return false;
    // ThreadSanitizer does not follow a wait by the steady clock.
    return try_lock() || wait_for([&] {
             return mutex_.try_lock_until(std::chrono::system_clock::now() + patience);
           });
  }

  void unlock() {
    set_holder({});
    mutex_.unlock();
  }

  /// In a forked child, whose other threads are gone.
  void forget_waiters() { waiters_ = 0; }

 private:
  void set_holder(std::thread::id thread) { holder_.store(thread, std::memory_order_relaxed); }

  bool wait_for(auto take) {
    ++waiters_;
    const bool is_taken = take();
    --waiters_;
    if (is_taken) set_holder(std::this_thread::get_id());
    return is_taken;
  }

  std::timed_mutex mutex_;
  std::atomic<unsigned> waiters_ = 0;
  std::atomic<std::thread::id> holder_;
};

}  // namespace verbena
