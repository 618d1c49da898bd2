#pragma once

#include <atomic>
#include <mutex>

namespace verbena {

/// A mutex that spinning threads cannot hog: try_lock() fails while anyone waits in lock().
class EngineLock {
 public:
  bool try_lock() { return waiters_.load(std::memory_order_relaxed) == 0 && mutex_.try_lock(); }
  void lock() {
    if (try_lock()) return;
    ++waiters_;
    mutex_.lock();
    --waiters_;
  }
  void unlock() { mutex_.unlock(); }

  /// In a forked child, whose other threads are gone.
  void forget_waiters() { waiters_ = 0; }

 private:
  std::mutex mutex_;
  std::atomic<unsigned> waiters_ = 0;
};

}  // namespace verbena
