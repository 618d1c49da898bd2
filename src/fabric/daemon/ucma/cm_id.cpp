#include "fabric/daemon/ucma/cm_id.hpp"

#include "os/process.hpp"

namespace verbena::ucma {

bool CmId::expects_listener(Instant now) const {
  return now - connect_started_at < kListenerTimeout &&
         std::ranges::any_of(session.ids, [this](const auto& each) {
           return each.second.remote_params && each.second.destination == destination;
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

bool Channel::clear_signal_if_empty() {
  return events_.empty() && std::exchange(is_signaled_, false);
}

std::optional<std::uint32_t> HandleAllocator::allocate() {
  if (free_.empty()) return next_ < kCount ? std::optional{next_++} : std::nullopt;
  const std::uint32_t number = free_.back();
  free_.pop_back();
  return number;
}

Result<CmId*> create_id(Session& session, Channel& channel, std::uint64_t uid,
                        std::uint16_t port_space, cm::Transport transport) {
  const auto handle = session.handles.allocate();
  if (!handle)
    return refuse(ENOMEM, "a process can have {} ids; destroy some", HandleAllocator::kCount);
  CmId id{session, &channel, *handle, uid, port_space, transport};
  id.local_params.receive_psn = os::random_number() & kMax24Bits;
  return &session.ids.emplace(*handle, std::move(id)).first->second;
}

Result<> expect_state(const CmId& id, CmId::State state, std::string_view advice) {
  if (id.state == state) return {};
  return refuse(EINVAL, "the id is not ready for that; {}", advice);
}

}  // namespace verbena::ucma
