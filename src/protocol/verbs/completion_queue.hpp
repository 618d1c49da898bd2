#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <mutex>

#include "base/buffer.hpp"
#include "base/qpn.hpp"
#include "base/result.hpp"
#include "protocol/verbs/notifier.hpp"
#include "protocol/verbs/slot_counter.hpp"

namespace verbena {

struct Completion {
  ibv_wc wc;
  SlotCounter* queue;   ///< Polling this completion frees...
  std::uint32_t slots;  ///< ...this many slots of that work queue.
  Instant time;
};

/// A ring with one producer, the holder of the engine's lock, and any number of pollers. Pollers
/// share a lock of their own, which an empty or a single-threaded queue does not take.
class CompletionQueue {
 public:
  struct Options {
    std::uint32_t number = 0;  ///< For explanations.
    bool single_threaded = false;
    bool ignore_overrun = false;  ///< When full, lose the oldest entry.
    std::pmr::memory_resource* storage = nullptr;
  };

  /// Room for at least `entries`. As on a card, a ring has 2^n slots and one stays free.
  static Buffer<Completion> make_ring(std::uint32_t entries, std::pmr::memory_resource* storage);

  CompletionQueue(std::uint32_t entries, const Options& options, EventTarget& target,
                  Notifier& notifier);

  // From any thread.

  bool is_empty() const {
    return head_.load(std::memory_order_relaxed) == tail_.load(std::memory_order_acquire);
  }
  /// Hands up to `most` completions to `take`, oldest first, and returns how many.
  template <class Take>
  std::uint32_t poll(std::uint32_t most, Take take);

  // Under the engine's lock.

  std::uint32_t number() const { return options_.number; }
  std::uint32_t capacity() const { return static_cast<std::uint32_t>(ring_.size() - 1); }
  std::pmr::memory_resource* storage() const { return options_.storage; }

  /// Adds an entry, which pollers see at the next Notifier::publish(). False on overrun.
  [[nodiscard]] bool push(const Completion& completion, bool solicited);
  void arm(bool solicited_only);
  /// Raises IBV_EVENT_CQ_ERR, and takes no more entries, as after an overrun.
  void break_down();
  /// Holds an event back until `count` completions have come or `period` has passed.
  void moderate(std::uint16_t count, Duration period);
  /// Moves into a ring that was made for `entries`, which gets the old storage in exchange.
  Result<> resize(std::uint32_t entries, Buffer<Completion>& ring);
  /// Removes the entries of a queue pair, or of a work queue, and frees their slots.
  void purge(Qpn qpn);
  void purge(const SlotCounter& queue);
  /// Ends its dealings with Notifier, before it is destroyed.
  void retire();
  /// In a forked child, where the thread that held the pollers' lock no longer exists.
  void forget_pollers() { std::construct_at(&pollers_); }

 private:
  friend class Notifier;
  enum class Armed : std::uint8_t { no, for_solicited, for_any };

  Completion& at(std::uint32_t index) const { return ring_[index & capacity()]; }
  bool make_room();
  template <class Match>
  void purge_if(Match match);
  void publish(Instant now);
  bool notify_if_due(Instant now);
  Instant event_due() const { return event_due_; }
  void set_armed(Armed armed);

  Options options_;
  EventTarget& target_;
  Notifier& notifier_;
  Buffer<Completion> ring_;

  std::mutex pollers_;
  std::atomic<std::uint32_t> head_ = 0;
  std::atomic<std::uint32_t> tail_ = 0;  ///< The end of what is published.
  std::uint32_t staged_tail_ = 0;
  bool has_overrun_ = false;
  ListHook<CompletionQueue> unpublished_{this};

  Armed armed_ = Armed::no;
  std::uint32_t awaited_ = 0;  ///< Completions since arming that call for the event.
  std::uint16_t moderation_count_ = 0;
  Duration moderation_period_{};
  Instant event_due_ = kNever;
};

template <class Take>
std::uint32_t CompletionQueue::poll(std::uint32_t most, Take take) {
  if (is_empty()) return 0;
  std::unique_lock lock{pollers_, std::defer_lock};
  if (!options_.single_threaded || options_.ignore_overrun) lock.lock();

  const std::uint32_t head = head_.load(std::memory_order_relaxed);
  const std::uint32_t count = std::min(most, tail_.load(std::memory_order_acquire) - head);
  for (std::uint32_t i = 0; i < count; ++i) {
    const Completion& completion = at(head + i);
    take(completion);
    completion.queue->give_back(completion.slots);
  }
  head_.store(head + count, std::memory_order_release);
  return count;
}

}  // namespace verbena
