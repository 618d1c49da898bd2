#pragma once

#include <deque>
#include <functional>
#include <string>

#include "base/mutex.hpp"

namespace verbena::os {

/// The library's lines for standard error. Adding one never waits, so it is safe under any lock.
/// They are written by the next thread of the program that leaves the library, before it can act on
/// what they explain, or else by the control thread once standard error has room.
class ErrorLog {
 public:
  /// Makes a line's text. It runs with no lock of the data path held.
  using Line = std::function<std::string()>;

  [[gnu::noinline]] static ErrorLog& instance();

  /// Returns false if too many lines are waiting already.
  bool add(Line line);

  /// With no lock held: writes what standard error takes at once.
  static void flush_if_needed() {
    if (needs_flush()) [[unlikely]]
      instance().flush();
  }
  static bool needs_flush() { return needs_flush_.load(std::memory_order_relaxed); }
  /// The same, but it waits for room for as long as `timeout`. Returns whether all is written.
  [[gnu::cold, gnu::noinline]] bool flush(Duration timeout = {});

  /// It is notified when lines are left that no thread of the program will write.
  EventCount& helper() { return helper_; }

  // For pthread_atfork. The child leaves its parent's lines to the parent.
  void before_fork() { queue_mutex_.lock(); }
  void after_fork_in_parent() { queue_mutex_.unlock(); }
  void after_fork_in_child();

 private:
  bool take_line();
  bool write_lines(Duration timeout);

  alignas(kCacheLinePair) static inline std::atomic<bool> needs_flush_ = false;

  Mutex queue_mutex_;
  std::deque<Line> lines_;
  Mutex writer_mutex_;
  std::string unwritten_;
  bool is_blocked_ = false;
  EventCount helper_;
};

}  // namespace verbena::os
