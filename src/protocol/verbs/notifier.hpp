#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <string>
#include <vector>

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

/// The completions, events and explanations that one worker has for the program. They are held back
/// until the packets of the same step have left, so that a peer has its acknowledgement before the
/// program sees the completion. The worker's lock guards it.
class Notifier {
 public:
  Notifier() { unpublished_.reserve(kUsualQueues), moderated_.reserve(kUsualQueues); }

  [[gnu::noinline]] void raise(EventTarget& target, ibv_event_type type) {
    events_.push_back({&target, type});
    has_pending_ = has_more_than_completions_ = true;
  }

  template <class... Args>
  [[gnu::cold, gnu::noinline]] void explain(fmt::format_string<Args...> format,
                                            Args&&... arguments) {
    explanations_.push_back(vtext(format, fmt::make_format_args(arguments...)));
    has_pending_ = true;
  }
  /// The explanations so far. Log them before publish(): a program may exit on what it sees.
  std::vector<std::string>& explanations() { return explanations_; }

  /// Whether publish() may have something to do.
  bool has_pending() const { return has_pending_; }
  /// Makes completions visible and delivers events.
  void publish(const Clock& clock);
  /// When a moderated completion event falls due.
  Instant next_deadline() const;
  /// Whether the program has asked for a completion event, and so may be asleep. Any thread may
  /// ask.
  bool is_any_queue_armed() const { return armed_queues_.load(std::memory_order_relaxed) > 0; }

 private:
  friend class CompletionQueue;
  static constexpr std::size_t kUsualQueues = 16;

  struct Event {
    EventTarget* target;
    ibv_event_type type;
  };

  void will_publish(CompletionQueue& queue) {
    unpublished_.push_back(&queue);
    has_pending_ = true;
  }
  void publish_completions(const Clock& clock);
  [[gnu::noinline]] void publish_all(const Clock& clock);

  bool has_pending_ = false;
  bool has_more_than_completions_ = false;
  std::vector<CompletionQueue*> unpublished_;
  std::vector<Event> events_;
  std::vector<std::string> explanations_;
  std::vector<CompletionQueue*> moderated_;  ///< Their completion events are not yet due.
  std::atomic<unsigned> armed_queues_ = 0;
};

}  // namespace verbena
