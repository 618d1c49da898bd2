#pragma once

#include <infiniband/verbs.h>

#include <deque>
#include <mutex>
#include <optional>

#include "base/mutex.hpp"
#include "os/descriptor.hpp"

namespace verbena::front {

/// How many events of one kind a program has taken about an object and not acknowledged.
/// Any thread may call it.
class Unacknowledged {
 public:
  void acknowledge(unsigned events);
  /// Blocks until there are none, saying so if that takes long. `owner` is for the explanation.
  void wait(std::string_view owner, std::string_view acknowledging_verb) const;
  void forget() { count_ = 0; }

 private:
  friend class EventQueue;
  std::atomic<std::uint32_t> count_ = 0;
  static inline std::atomic<unsigned> waiters_ =
      0;  ///< Of the process, since a waiter may free this.
};

/// Events that a program waits for on a descriptor: a completion channel's, or a device's.
/// The descriptor is a semaphore, so poll, epoll, O_NONBLOCK and signals work as with the kernel's.
class EventQueue {
 public:
  struct Event {
    void* element;  ///< The object, as the program knows it.
    ibv_event_type type;
    Unacknowledged* unacknowledged;  ///< Null if nothing waits for the acknowledgement.
  };

  static Result<EventQueue> create();
  /// Only while it is new.
  EventQueue(EventQueue&& other) noexcept : fd_{std::move(other.fd_)} {}

  int fd() const { return fd_.get(); }
  void push(const Event& event);
  bool is_empty() const { return size_.load(std::memory_order_relaxed) == 0; }
  /// Blocks as read() would, and is a cancellation point. On failure, errno says why.
  std::optional<Event> take();
  /// Drops the events about an object that nobody has taken yet.
  void forget(const void* element);
  /// Gives a forked child a queue of its own behind the same descriptor number.
  void separate_from_parent();

 private:
  explicit EventQueue(os::Descriptor fd) : fd_{std::move(fd)} {}

  os::Descriptor fd_;
  Mutex mutex_;
  std::deque<Event> events_;
  std::atomic<std::size_t> size_ = 0;  ///< For a look without the lock.
};

}  // namespace verbena::front
