#pragma once

#include <infiniband/verbs.h>

#include <string>
#include <vector>

#include "base/intrusive_list.hpp"
#include "base/text.hpp"
#include "base/time.hpp"

namespace verbena {

class CompletionQueue;

/// The program's side of a queue: where its events go.
class EventTarget {
 public:
  virtual ~EventTarget() = default;
  virtual void on_async_event(ibv_event_type type) = 0;
  virtual void on_completion_event() {}
  // These two are told at once.
  virtual void on_overrun() {}
  virtual void on_removal() {}
};

/// What the protocol core has to tell the program. It is held back until the packets of the same
/// step have left, so that a peer has its acknowledgement before the program sees the completion.
class Notifier {
 public:
  void raise(EventTarget& target, ibv_event_type type) { events_.push_back({&target, type}); }

  template <class... Args>
  [[gnu::cold]] void explain(fmt::format_string<Args...> format, Args&&... arguments) {
    explanations_.push_back(vtext(format, fmt::make_format_args(arguments...)));
  }

  /// The explanations so far. Print them before publish(): a program may exit on what it sees.
  std::vector<std::string>& explanations() { return explanations_; }

  bool has_pending() const {
    return !unpublished_.empty() || !events_.empty() || !explanations_.empty();
  }

  /// Makes completions visible and delivers events.
  void publish(Instant now);

  /// When a moderated completion event falls due.
  Instant next_deadline() const;

  /// Whether the program has asked for a completion event, and so may be asleep.
  bool is_any_queue_armed() const { return armed_queues_ > 0; }

 private:
  friend class CompletionQueue;

  struct Event {
    EventTarget* target;
    ibv_event_type type;
  };

  std::vector<Event> events_;
  std::vector<std::string> explanations_;
  IntrusiveList<CompletionQueue> unpublished_;
  std::vector<CompletionQueue*> moderated_;
  unsigned armed_queues_ = 0;
};

}  // namespace verbena
