#include "protocol/cm/agent.hpp"

namespace verbena::cm {

using wire::Mad;

Agent::Upkeep::Upkeep(Agent& agent, Handle handle) : agent_{agent}, handle_{handle} {
  agent_.timers_.erase({agent_.connections_.at(handle_).deadline(), handle_});
}

Agent::Upkeep::~Upkeep() {
  const Connection& connection = agent_.connections_.at(handle_);
  if (connection.deadline() != kNever) agent_.timers_.emplace(connection.deadline(), handle_);
  if (connection.state() != Connection::State::closed) return;

  const AddressVector& to = connection.way().av;
  const auto asker =
      agent_.askers_.find({to.destination, to.destination_lid, connection.peer_id()});
  if (asker != agent_.askers_.end() && asker->second == handle_) agent_.askers_.erase(asker);
  if (connection.is_released()) agent_.connections_.erase(handle_);
}

Handle Agent::new_handle() {
  do {
    ++last_id_;
  } while (last_id_ == 0 || connections_.contains(Handle{last_id_}));
  return Handle{last_id_};
}

Handle Agent::connect(Instant now, const Message& request) {
  const Handle handle = new_handle();
  connections_.try_emplace(handle, outbox, handle, now, request);
  const Upkeep upkeep{*this, handle};
  return handle;
}

void Agent::release(Instant now, Handle handle) {
  with(handle, [now](Connection& connection) { connection.release(now); });
}

const Connection* Agent::find(Handle handle) const {
  const auto found = connections_.find(handle);
  return found == connections_.end() ? nullptr : &found->second;
}

std::optional<Handle> Agent::addressee(const Message& message) const {
  const Mad& mad = message.mad;
  const AddressVector& from = message.way.av;
  const bool is_request =
      mad.kind() == Mad::Kind::request || mad.kind() == Mad::Kind::lookup_request;
  const bool is_lookup_reply = mad.kind() == Mad::Kind::lookup_reply;
  const std::uint32_t ours =
      mad.get(is_lookup_reply ? wire::lookup_reply::kRequestId : wire::kReceiverId);
  const std::uint32_t theirs = mad.get(wire::kSenderId);
  if (is_request || (mad.kind() == Mad::Kind::reject && ours == 0)) {
    const auto asker = askers_.find({from.source, from.source_lid, theirs});
    return asker == askers_.end() ? std::nullopt : std::optional{asker->second};
  }
  // Knowing an ID is not enough: the message must come from the connection's peer.
  const Connection* const connection = find(Handle{ours});
  if (connection == nullptr || connection->way().av.destination != from.source ||
      (connection->peer_id() != 0 && connection->peer_id() != theirs)) {
    return std::nullopt;
  }
  return Handle{ours};
}

void Agent::handle(Instant now, const Message& message) {
  const std::optional<Handle> handle = addressee(message);
  if (!handle) return handle_stranger(message);
  with(*handle, [&](Connection& connection) { connection.handle(now, message); });
}

void Agent::handle_stranger(const Message& message) {
  const Mad& mad = message.mad;
  const auto answer = [&](Mad::Kind kind) -> Mad& {
    Mad made{kind, mad.transaction()};
    made.set(wire::kSenderId, mad.get(wire::kReceiverId))
        .set(wire::kReceiverId, mad.get(wire::kSenderId));
    return outbox.messages.emplace_back(Message{message.way.reversed(), made}).mad;
  };
  if (mad.kind() == Mad::Kind::disconnect_request) {
    answer(Mad::Kind::disconnect_reply);
  } else if (mad.kind() == Mad::Kind::reply) {
    answer(Mad::Kind::reject)
        .set(wire::reject::kAbout, static_cast<unsigned>(wire::About::reply))
        .set(wire::reject::kReason, wire::reject::kInvalidCommId);
  } else if ((mad.kind() == Mad::Kind::request || mad.kind() == Mad::Kind::lookup_request) &&
             size() < kMaxConnections) {
    const AddressVector& from = message.way.av;
    const Handle handle = new_handle();
    connections_.try_emplace(handle, outbox, handle, message);
    askers_[{from.source, from.source_lid, mad.get(wire::kSenderId)}] = handle;
  }
}

void Agent::handle_timeouts(Instant now) {
  while (next_deadline() <= now) {
    with(timers_.begin()->second,
         [now](Connection& connection) { connection.handle_timeout(now); });
  }
}

}  // namespace verbena::cm
