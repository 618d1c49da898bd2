#pragma once

#include <pthread.h>

#include <atomic>

#include "adapter/device/attachment.hpp"

namespace verbena {

class Engine;

/// Does what a card does while its program makes no calls: serves one-sided operations, runs timers
/// and raises completion events.
///
/// It is either *attentive*, woken by every packet, or *napping*. Waking it would cost a polling
/// program more than the packet itself, so when it keeps finding the program at work it naps, and
/// looks once a millisecond whether the program still polls.
class ProgressThread {
 public:
  ProgressThread(Engine& engine, Attachment& attachment)
      : engine_{engine}, attachment_{attachment} {}

  Result<> start();
  /// Without the engine's lock.
  void stop();

  // With the engine's lock.

  bool is_napping() const { return is_napping_.load(std::memory_order_relaxed); }
  /// A thread of the program is leaving the engine: makes sure of what is due next.
  void take_over() {
    if (!is_napping()) brief();
  }
  /// The program may stop polling now.
  void end_nap() {
    if (is_napping_.exchange(false)) wake();
  }

 private:
  void run();
  void brief();
  bool choose_acks();
  void attend();
  void nap();
  bool should_nap(bool was_contended, Progress progress);
  void wait(Instant deadline, bool for_packets);
  void wake();

  Engine& engine_;
  Attachment& attachment_;
  pthread_t thread_{};
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> is_napping_ = false;
  std::atomic<Instant> wakes_at_;  ///< In the past unless it sleeps attentively.

  // The thread's own.
  bool can_spin_ = false;
  Instant spins_until_;
  Instant last_call_seen_;
  std::uint32_t polls_seen_ = 0;
  std::uint32_t calls_seen_ = 0;
  int redundancy_ = 0;  ///< Grows while the program would have done the work anyway.
  int redundancy_for_nap_ = 0;
  bool has_just_napped_ = false;
};

}  // namespace verbena
