#include "fabric/daemon/ucma/identifier.hpp"

#include "os/process.hpp"

namespace verbena::ucma {

bool Identifier::expects_listener(Instant now) const {
  return now - asked_at < kPatienceForListener &&
         std::ranges::any_of(session.identifiers, [this](const auto& each) {
           return each.second.theirs && each.second.destination == destination;
         });
}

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

Result<Identifier*> create_identifier(Session& session, Channel& channel, std::uint64_t uid,
                                      std::uint16_t port_space, cm::Transport transport) {
  const auto handle = session.numbers.take();
  if (!handle)
    return refuse(ENOMEM, "a process can have {} ids; destroy some", SmallNumbers::kCount);
  Identifier id{session, &channel, *handle, uid, port_space, transport};
  id.ours.receive_psn = os::random_number() & kMax24Bits;
  return &session.identifiers.emplace(*handle, std::move(id)).first->second;
}

Result<> expect_state(const Identifier& id, Identifier::State state, std::string_view mend) {
  if (id.state == state) return {};
  return refuse(EINVAL, "the id is not ready for that; {}", mend);
}

}  // namespace verbena::ucma
