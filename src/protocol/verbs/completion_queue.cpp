#include "protocol/verbs/completion_queue.hpp"

#include <algorithm>
#include <bit>

namespace verbena {

Buffer<Completion> CompletionQueue::make_ring(std::uint32_t entries,
                                              std::pmr::memory_resource* storage) {
  return Buffer<Completion>{std::bit_ceil(entries + 1), storage};
}

CompletionQueue::CompletionQueue(std::uint32_t entries, const Options& options, EventTarget& target,
                                 Notifier& notifier)
    : options_{options},
      target_{target},
      notifier_{notifier},
      ring_{make_ring(entries, options.storage)} {}

bool CompletionQueue::push(const Completion& completion, bool solicited) {
  const bool is_full = staged_tail_ - head_.load(std::memory_order_acquire) == capacity();
  if (has_overrun_ || (is_full && !make_room())) [[unlikely]]
    return false;

  at(staged_tail_++) = completion;
  notifier_.unpublished_.push_back(unpublished_);
  const bool is_urgent = solicited || completion.wc.status != IBV_WC_SUCCESS;
  if (armed_ == Armed::for_any || (armed_ == Armed::for_solicited && is_urgent)) ++awaited_;
  return true;
}

void CompletionQueue::break_down() {
  if (!std::exchange(has_overrun_, true)) notifier_.raise(target_, IBV_EVENT_CQ_ERR);
}

bool CompletionQueue::make_room() {
  if (!options_.ignore_overrun) {
    break_down();
    target_.on_overrun();
    notifier_.explain(
        "CQ {} overran its {} entries (IBV_EVENT_CQ_ERR); poll it more often, or make "
        "it as large as the queues that feed it",
        number(), capacity());
    return false;
  }
  const std::scoped_lock lock{pollers_};
  const std::uint32_t head = head_;
  if (staged_tail_ - head < capacity()) return true;
  at(head).queue->give_back(at(head).slots);
  if (tail_ == head) tail_ = head + 1;
  head_ = head + 1;
  return true;
}

void CompletionQueue::publish(Instant now) {
  for (std::uint32_t i = tail_.load(std::memory_order_relaxed); i != staged_tail_; ++i) {
    at(i).time = now;
  }
  tail_.store(staged_tail_, std::memory_order_release);
  if (awaited_ == 0) return;

  if (event_due_ == kNever) notifier_.moderated_.push_back(this);
  const bool has_enough = moderation_count_ != 0 && awaited_ >= moderation_count_;
  event_due_ = std::min(event_due_, has_enough ? now : now + moderation_period_);
}

bool CompletionQueue::notify_if_due(Instant now) {
  if (now < event_due_) return false;
  set_armed(Armed::no);
  awaited_ = 0;
  event_due_ = kNever;
  target_.on_completion_event();
  return true;
}

void CompletionQueue::set_armed(Armed armed) {
  if (armed_ != Armed::no) --notifier_.armed_queues_;
  if (armed != Armed::no) ++notifier_.armed_queues_;
  armed_ = armed;
}

void CompletionQueue::arm(bool solicited_only) {
  set_armed(std::max(armed_, solicited_only ? Armed::for_solicited : Armed::for_any));
}

void CompletionQueue::moderate(std::uint16_t count, Duration period) {
  moderation_count_ = count;
  moderation_period_ = period;
}

Result<> CompletionQueue::resize(std::uint32_t entries, Buffer<Completion>& ring) {
  const std::scoped_lock lock{pollers_};
  const std::uint32_t held = staged_tail_ - head_;
  if (held > entries) {
    return refuse(EINVAL, "CQ {} holds {}, more than its new size; poll it first", number(),
                  counted(held, "completion"));
  }
  for (std::uint32_t i = head_; i != staged_tail_; ++i) ring[i & (ring.size() - 1)] = at(i);
  std::swap(ring_, ring);
  return {};
}

template <class Match>
void CompletionQueue::purge_if(Match match) {
  const std::scoped_lock lock{pollers_};
  std::uint32_t kept = head_;
  std::uint32_t published = head_;
  for (std::uint32_t i = head_; i != staged_tail_; ++i) {
    if (match(at(i))) {
      at(i).queue->give_back(at(i).slots);
    } else {
      at(kept++) = at(i);
    }
    if (i + 1 == tail_) published = kept;
  }
  staged_tail_ = kept;
  tail_ = published;
}

void CompletionQueue::purge(Qpn qpn) {
  purge_if([qpn](const Completion& completion) { return completion.wc.qp_num == qpn; });
}

void CompletionQueue::purge(const SlotCounter& queue) {
  purge_if([&queue](const Completion& completion) { return completion.queue == &queue; });
}

void CompletionQueue::retire() {
  set_armed(Armed::no);
  unpublished_.unlink();
  std::erase(notifier_.moderated_, this);
}

}  // namespace verbena
