#include "protocol/cm/agent.hpp"

namespace verbena::cm {

using wire::Mad;

Agent::UpdateGuard::UpdateGuard(Agent& agent, CommId comm_id) : agent_{agent}, comm_id_{comm_id} {
  agent_.timers_.erase({agent_.connections_.at(comm_id_).deadline(), comm_id_});
}

Agent::UpdateGuard::~UpdateGuard() {
  const Connection& connection = agent_.connections_.at(comm_id_);
  if (connection.deadline() != kNever) agent_.timers_.emplace(connection.deadline(), comm_id_);
  if (connection.state() != Connection::State::closed) return;

  const AddressVector& to = connection.route().av;
  const auto found =
      agent_.by_remote_id_.find({to.destination, to.destination_lid, connection.remote_id()});
  if (found != agent_.by_remote_id_.end() && found->second == comm_id_)
    agent_.by_remote_id_.erase(found);
  if (connection.is_released()) agent_.connections_.erase(comm_id_);
}

CommId Agent::allocate_comm_id() {
  do {
    ++last_id_;
  } while (last_id_ == 0 || connections_.contains(CommId{last_id_}));
  return CommId{last_id_};
}

CommId Agent::connect(Instant now, const Message& request) {
  const CommId comm_id = allocate_comm_id();
  connections_.try_emplace(comm_id, outbox, comm_id, now, request);
  const UpdateGuard guard{*this, comm_id};
  return comm_id;
}

void Agent::release(Instant now, CommId comm_id) {
  with(comm_id, [now](Connection& connection) { connection.release(now); });
}

const Connection* Agent::find(CommId comm_id) const {
  const auto found = connections_.find(comm_id);
  return found == connections_.end() ? nullptr : &found->second;
}

std::optional<CommId> Agent::find_recipient(const Message& message) const {
  const Mad& mad = message.mad;
  const AddressVector& from = message.route.av;
  const bool is_request = mad.kind() == Mad::Kind::req || mad.kind() == Mad::Kind::sidr_req;
  const bool is_sidr_rep = mad.kind() == Mad::Kind::sidr_rep;
  const std::uint32_t local_id =
      mad.get(is_sidr_rep ? wire::sidr_rep::kRequestId : wire::kRemoteCommId);
  const std::uint32_t remote_id = mad.get(wire::kLocalCommId);
  if (is_request || (mad.kind() == Mad::Kind::rej && local_id == 0)) {
    const auto found = by_remote_id_.find({from.source, from.source_lid, remote_id});
    return found == by_remote_id_.end() ? std::nullopt : std::optional{found->second};
  }
  // Knowing an ID is not enough: the message must come from the connection's peer.
  const Connection* const connection = find(CommId{local_id});
  if (connection == nullptr || connection->route().av.destination != from.source ||
      (connection->remote_id() != 0 && connection->remote_id() != remote_id)) {
    return std::nullopt;
  }
  return CommId{local_id};
}

void Agent::handle_message(Instant now, const Message& message) {
  const std::optional<CommId> comm_id = find_recipient(message);
  if (!comm_id) return handle_unmatched(message);
  with(*comm_id, [&](Connection& connection) { connection.handle_message(now, message); });
}

void Agent::handle_unmatched(const Message& message) {
  const Mad& mad = message.mad;
  const auto answer = [&](Mad::Kind kind) -> Mad& {
    Mad response{kind, mad.transaction_id()};
    response.set(wire::kLocalCommId, mad.get(wire::kRemoteCommId))
        .set(wire::kRemoteCommId, mad.get(wire::kLocalCommId));
    return outbox.messages.emplace_back(Message{message.route.reversed(), response}).mad;
  };
  if (mad.kind() == Mad::Kind::dreq) {
    answer(Mad::Kind::drep);
  } else if (mad.kind() == Mad::Kind::rep) {
    answer(Mad::Kind::rej)
        .set(wire::rej::kMessageRejected, static_cast<unsigned>(wire::RespondsTo::rep))
        .set(wire::rej::kReason, wire::rej::kInvalidCommId);
  } else if ((mad.kind() == Mad::Kind::req || mad.kind() == Mad::Kind::sidr_req) &&
             size() < kMaxConnections) {
    const AddressVector& from = message.route.av;
    const CommId comm_id = allocate_comm_id();
    connections_.try_emplace(comm_id, outbox, comm_id, message);
    by_remote_id_[{from.source, from.source_lid, mad.get(wire::kLocalCommId)}] = comm_id;
  }
}

void Agent::handle_timeouts(Instant now) {
  while (next_deadline() <= now) {
    with(timers_.begin()->second,
         [now](Connection& connection) { connection.handle_timeout(now); });
  }
}

}  // namespace verbena::cm
