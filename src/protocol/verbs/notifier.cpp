#include "protocol/verbs/notifier.hpp"

#include <algorithm>

#include "protocol/verbs/completion_queue.hpp"

namespace verbena {

void Notifier::publish(Instant now) {
  // Events first: a program that polls a flushed completion expects the event that explains it.
  // The last-WQE event is the exception, since it promises that the completions are there.
  for (const Event& event : events_) {
    if (event.type != IBV_EVENT_QP_LAST_WQE_REACHED) event.target->on_async_event(event.type);
  }
  while (!unpublished_.empty()) unpublished_.pop_front().publish(now);
  for (const Event& event : events_) {
    if (event.type == IBV_EVENT_QP_LAST_WQE_REACHED) event.target->on_async_event(event.type);
  }
  events_.clear();
  std::erase_if(moderated_, [now](CompletionQueue* queue) { return queue->notify_if_due(now); });
}

Instant Notifier::next_deadline() const {
  Instant first = kNever;
  for (const CompletionQueue* queue : moderated_) first = std::min(first, queue->event_due());
  return first;
}

}  // namespace verbena
