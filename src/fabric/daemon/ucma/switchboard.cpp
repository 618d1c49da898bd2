#include "fabric/daemon/ucma/switchboard.hpp"

#include "fabric/daemon/ucma/addressing.hpp"
#include "fabric/daemon/ucma/events.hpp"
#include "os/clock.hpp"
#include "os/process.hpp"

namespace verbena::ucma {
namespace {

using cm::Transport;
using State = Identifier::State;

/// The addresses in a request's private data are the sender's to make up. From another machine
/// they must be those of the packet, or it could reach a listener that is bound to loopback.
bool is_plausible(const cm::ConnectRequest& request, const cm::Route& arrival) {
  return !arrival.is_wire || arrival.av.source == arrival.av.destination ||
         arrival.av.source.is_loopback() || request.destination.address == arrival.av.destination;
}

}  // namespace

Switchboard::Switchboard(EventLoop& loop, WirePorts& wire)
    : calls{loop, ports}, wire_{wire}, agent_{os::random_number()} {}

void Switchboard::destroy(Identifier& id) {
  Session& session = id.session;
  for (const PendingEvent& unseen :
       id.channel->extract([&](const PendingEvent& event) { return event.owner == &id; })) {
    if (unseen.newcomer != nullptr) destroy(*unseen.newcomer);
  }
  // Its own request may be unseen too, if its whole channel is going.
  id.channel->extract([&](const PendingEvent& event) { return event.newcomer == &id; });
  std::erase_if(session.memberships, [&](const auto& each) {
    if (each.second.owner == &id) session.numbers.give_back(each.first);
    return each.second.owner == &id;
  });
  if (id.connection) {
    owners_.erase(*id.connection);
    agent_.release(os::now(), *id.connection);
    (farewells_[*id.connection] = party_of(id)).leases = std::move(id.leases);
  }
  calls.forget(id);
  ports.release(id);
  session.numbers.give_back(id.handle);
  session.identifiers.erase(id.handle);
}

Result<> Switchboard::open_wire(Identifier& id) {
  for (const Port& port : id.session.ports) {
    for (const GidEntry& entry : port.gids) {
      if (port.netdev.empty() || entry.gid.is_zero() ||
          (id.device.port != nullptr && entry.gid != id.device.path.source))
        continue;
      VERBENA_TRY(lease, wire_.lease({entry.gid, entry.interface_index}));
      id.leases.insert(std::move(lease));
    }
  }
  return {};
}

void Switchboard::follow_devices(Session& session) {
  for (auto& [handle, id] : session.identifiers) {
    // An address that cannot be had is reported by the program's own device.
    if (id.state == State::listening) id.is_iwarp() ? calls.listen(id) : open_wire(id);
    if (id.device.port != nullptr && id.device.port->imposed.is_unplugged && id.uid != 0 &&
        !std::exchange(id.has_lost_device, true)) {
      id.channel->push(event_for(id, EventType::device_removal));
    }
    const bool is_lost =
        id.device.port != nullptr && id.device.port->find_gid(id.device.path.source) == nullptr;
    if (std::exchange(id.has_lost_address, is_lost) || !is_lost || id.uid == 0) continue;
    id.channel->push(event_for(id, EventType::address_change, 0,
                               text("RDMA_CM_EVENT_ADDR_CHANGE: {} no longer has the address {}",
                                    id.device.port->name, to_string(id.device.path.source))));
  }
}

void Switchboard::connect(Identifier& id) {
  id.state = State::connecting;
  id.connection = agent_.connect(os::now(), {id.device.route(), cm::make_request(id.request)});
  owners_[*id.connection] = &id;
}

Result<> Switchboard::act(Identifier& id,
                          const std::function<bool(cm::Connection&, Instant)>& action) {
  if (!id.connection)
    return refuse(EINVAL, "the id has no connection; use one that has connected or had a request");
  if (agent_.with(*id.connection,
                  [&](cm::Connection& connection) { return action(connection, os::now()); }))
    return {};
  return refuse(EINVAL, "the connection with {} is past that step, or its peer has gone",
                to_string(id.destination));
}

Switchboard::Party Switchboard::party_of(std::optional<cm::CommId> comm_id) const {
  if (!comm_id) return {};
  if (const auto owner = owners_.find(*comm_id); owner != owners_.end())
    return party_of(*owner->second);
  const auto gone = farewells_.find(*comm_id);
  return gone != farewells_.end() ? gone->second : Party{};
}

void Switchboard::pass(const Party& party, const cm::Message& message, faults::Direction direction,
                       MessageTap::PacketSink& sink) {
  if (!party.tap || !party.tap->is_needed()) return sink.take(message);
  party.tap->pass(os::now(), message, party.device, direction, sink);
  holding_.insert(party.tap);
}

void Switchboard::handle_message(const cm::Message& message) {
  Party party = party_of(agent_.find_recipient(message));
  const bool is_request =
      message.mad.kind() == wire::Mad::Kind::req || message.mad.kind() == wire::Mad::Kind::sidr_req;
  if (const auto request =
          is_request && !party.tap ? cm::read_request(message.mad) : std::nullopt) {
    const auto listeners = ports.listeners(request->port_space, request->destination);
    // As if it were lost, so that it comes again.
    if (listeners.empty() &&
        ports.expects_listener(os::now(), request->port_space, request->destination.port))
      return;
    for (const Identifier* listener : listeners) {
      if (const auto device = find_receiver(listener->session.ports, message.route))
        party = {listener->session.tap, device->port->name};
    }
  }
  pass(party, message, faults::Direction::in, entrance_);
}

void Switchboard::send(const cm::Message& message) {
  const auto owner = message.sender ? owners_.find(*message.sender) : owners_.end();
  if (owner != owners_.end() && !owner->second->device.port->is_up) return;
  pass(party_of(message.sender), message, faults::Direction::out, departures_);
}

/// A rejection that is passed over is as if lost, so the request goes again.
void Switchboard::receive(const cm::Message& message) {
  const bool says_nobody_listens =
      message.mad.kind() == wire::Mad::Kind::rej &&
      message.mad.get(wire::rej::kReason) == wire::rej::kInvalidServiceId;
  if (says_nobody_listens) {
    const auto owner = owners_.find(agent_.find_recipient(message).value_or(cm::CommId{}));
    if (owner != owners_.end() && owner->second->expects_listener(os::now())) return;
  }
  agent_.handle_message(os::now(), message);
}

Instant Switchboard::next_deadline() const {
  Instant first = std::min(agent_.next_deadline(), calls.next_deadline());
  for (const auto& tap : holding_) first = std::min(first, tap->next_deadline());
  return first;
}

void Switchboard::settle() {
  agent_.handle_timeouts(os::now());
  calls.handle_timeouts(os::now());
  for (const auto& tap : holding_) tap->release(os::now());
  auto& [messages, events] = agent_.outbox;
  while (!events.empty() || !messages.empty() || !arrivals_.empty()) {
    for (const cm::Event& event : std::exchange(events, {})) handle_event(event);
    for (const cm::Message& message : std::exchange(messages, {})) send(message);
    for (const cm::Message& message : std::exchange(arrivals_, {})) handle_message(message);
  }
  std::erase_if(holding_, [](const auto& tap) { return tap->next_deadline() == kNever; });
  std::erase_if(farewells_, [this](const auto& each) {
    const cm::Connection* const connection = agent_.find(each.first);
    return connection == nullptr || connection->state() != cm::Connection::State::dreq_sent;
  });
}

void Switchboard::handle_event(const cm::Event& event) {
  if (event.kind == cm::Event::Kind::req_received)
    return handle_request(event.comm_id, *event.cause);
  const auto owner = owners_.find(event.comm_id);
  // As in the kernel, a program hears nothing of an id that it has not accepted. Accepting fails.
  if (owner != owners_.end() && owner->second->uid != 0)
    owner->second->channel->push(translate(*owner->second, event));
}

void Switchboard::handle_request(cm::CommId comm_id, const cm::Message& message) {
  const auto offered = offer_to_listener(comm_id, message);
  if (offered) return;
  agent_.with(comm_id, [&](cm::Connection& connection) {
    connection.reject(os::now(), offered.error().reason, {});
  });
  agent_.release(os::now(), comm_id);
}

tl::expected<void, Switchboard::Refused> Switchboard::offer_to_listener(
    cm::CommId comm_id, const cm::Message& message) {
  const auto refused = [](std::uint16_t reason) { return tl::unexpected{Refused{reason}}; };
  const auto request = cm::read_request(message.mad);
  if (!request || !is_plausible(*request, message.route))
    return refused(wire::rej::kInvalidServiceId);
  for (Identifier* listener : ports.listeners(request->port_space, request->destination)) {
    const auto device = find_receiver(listener->session.ports, message.route);
    if (!device) continue;
    const bool is_sidr = request->transport == Transport::ud;
    if (listener->transport != request->transport) return refused(wire::rej::kInvalidTransport);
    if (!is_sidr && (request->mtu < IBV_MTU_256 || request->mtu > device->port->mtu))
      return refused(wire::rej::kInvalidMtu);
    if (listener->backlog_left == 0) return refused(wire::rej::kConsumerReject);
    const auto created = create_identifier(listener->session, *listener->channel, 0,
                                           listener->port_space, listener->transport);
    if (!created) return refused(wire::rej::kConsumerReject);

    Identifier& id = **created;
    id.source = request->destination;
    id.destination = request->source;
    id.device = *device;
    id.device.path.flow_label = request->path.flow_label;
    id.device.path.traffic_class = listener->traffic_class.value_or(request->path.traffic_class);
    id.leases = listener->leases;
    id.connection = comm_id;
    id.request = *request;
    id.theirs = request->params;
    owners_[comm_id] = &id;
    announce(*listener, id);
    return {};
  }
  return refused(wire::rej::kInvalidServiceId);
}

}  // namespace verbena::ucma
