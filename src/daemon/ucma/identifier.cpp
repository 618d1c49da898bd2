#include "daemon/ucma/identifier.hpp"

namespace verbena::ucma {

void Channel::push(PendingEvent event) {
  events_.push_back(std::move(event));
  if (!std::exchange(is_signaled_, true))
    send(socket_.fd.get(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

std::optional<PendingEvent> Channel::pop() {
  if (events_.empty()) return std::nullopt;
  PendingEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

bool Channel::has_run_dry() { return events_.empty() && std::exchange(is_signaled_, false); }

std::optional<std::uint32_t> SmallNumbers::take() {
  if (spare_.empty()) return next_ < kCount ? std::optional{next_++} : std::nullopt;
  const std::uint32_t number = spare_.back();
  spare_.pop_back();
  return number;
}

}  // namespace verbena::ucma
