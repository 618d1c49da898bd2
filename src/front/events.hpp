#pragma once

#include <infiniband/verbs.h>

#include <deque>
#include <mutex>
#include <optional>

#include "os/descriptor.hpp"

namespace verbena::front {

/// How many events of one kind a program has taken about an object and not acknowledged.
/// EventQueue::mutex() guards it.
class Unacknowledged {
 public:
  void acknowledge(unsigned events);
  /// Blocks until there are none, saying so if that takes long. `owner` is for the explanation.
  void wait(std::string_view owner, std::string_view acknowledging_verb);
  void forget() { count_ = 0; }

 private:
  friend class EventQueue;
  std::uint64_t count_ = 0;
};

/// Events that a program waits for on a descriptor: a completion channel's, or a device's.
/// The descriptor is a semaphore, so poll, epoll, O_NONBLOCK and signals work as with the kernel's.
class EventQueue {
 public:
  struct Event {
    void* element;  ///< The object, as the program knows it.
    ibv_event_type type;
    Unacknowledged* account;  ///< Null if nothing waits for the acknowledgement.
  };

  /// One lock guards all queues. It is taken last.
  static std::mutex& mutex();
  /// With that lock held since before the fork. Releases it.
  static void after_fork_in_child();

  static Result<EventQueue> create();

  int fd() const { return fd_.get(); }
  void push(const Event& event);
  /// Blocks as read() would, and is a cancellation point. On failure, errno says why.
  std::optional<Event> take();
  /// Drops the events about an object that nobody has taken yet.
  void forget(const void* element);
  /// Gives a forked child a queue of its own behind the same descriptor number.
  void separate_from_parent();

 private:
  explicit EventQueue(os::Descriptor fd) : fd_{std::move(fd)} {}

  os::Descriptor fd_;
  std::deque<Event> events_;
};

}  // namespace verbena::front
