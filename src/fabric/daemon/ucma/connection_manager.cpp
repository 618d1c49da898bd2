#include "fabric/daemon/ucma/connection_manager.hpp"

#include "fabric/daemon/ucma/addressing.hpp"
#include "fabric/daemon/ucma/events.hpp"
#include "os/clock.hpp"
#include "os/process.hpp"

namespace verbena::ucma {
namespace {

using cm::Transport;
using State = CmId::State;

/// The sender can forge the addresses in a request's private data. From another machine the
/// destination must match the packet's, or the request could reach a listener bound to loopback.
bool has_valid_destination(const cm::ConnectRequest& request, const cm::Route& arrival) {
  return !arrival.is_wire || arrival.av.source == arrival.av.destination ||
         arrival.av.source.is_loopback() || request.destination.address == arrival.av.destination;
}

}  // namespace

ConnectionManager::ConnectionManager(EventLoop& loop, WirePorts& wire)
    : iwarp{loop, ports}, wire_{wire}, agent_{os::random_number()} {}

void ConnectionManager::destroy(CmId& id) {
  Session& session = id.session;
  for (const PendingEvent& unreported :
       id.channel->extract([&](const PendingEvent& event) { return event.owner == &id; })) {
    if (unreported.new_id != nullptr) destroy(*unreported.new_id);
  }
  // Its own connect request may still be queued, if the whole channel is closing.
  id.channel->extract([&](const PendingEvent& event) { return event.new_id == &id; });
  std::erase_if(session.memberships, [&](const auto& each) {
    if (each.second.owner == &id) session.handles.release(each.first);
    return each.second.owner == &id;
  });
  if (id.connection) {
    owners_.erase(*id.connection);
    agent_.release(os::now(), *id.connection);
    (closing_[*id.connection] = context_of(id)).leases = std::move(id.leases);
  }
  iwarp.remove(id);
  ports.release(id);
  session.handles.release(id.handle);
  session.ids.erase(id.handle);
}

Result<> ConnectionManager::open_udp_ports(CmId& id) {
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

void ConnectionManager::handle_device_change(Session& session) {
  for (auto& [handle, id] : session.ids) {
    // The program's own device reports an address that cannot be bound.
    if (id.state == State::listening) id.is_iwarp() ? iwarp.listen(id) : open_udp_ports(id);
    if (id.device.port != nullptr && id.device.port->injected.is_unplugged && id.uid != 0 &&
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

void ConnectionManager::connect(CmId& id) {
  id.state = State::connecting;
  id.connection = agent_.connect(os::now(), {id.device.route(), cm::make_request(id.request)});
  owners_[*id.connection] = &id;
}

Result<> ConnectionManager::with_connection(
    CmId& id, const std::function<bool(cm::Connection&, Instant)>& action) {
  if (!id.connection)
    return refuse(EINVAL, "the id has no connection; use one that has connected or had a request");
  if (agent_.with(*id.connection,
                  [&](cm::Connection& connection) { return action(connection, os::now()); }))
    return {};
  return refuse(EINVAL, "the connection with {} is past that step, or its peer has gone",
                to_string(id.destination));
}

ConnectionManager::MessageContext ConnectionManager::context_of(
    std::optional<cm::CommId> comm_id) const {
  if (!comm_id) return {};
  if (const auto owner = owners_.find(*comm_id); owner != owners_.end())
    return context_of(*owner->second);
  const auto closing = closing_.find(*comm_id);
  return closing != closing_.end() ? closing->second : MessageContext{};
}

void ConnectionManager::pass_through_tap(const MessageContext& context, const cm::Message& message,
                                         faults::Direction direction,
                                         MessageTap::PacketSink& sink) {
  if (!context.tap || !context.tap->is_needed()) return sink.take(message);
  context.tap->pass(os::now(), message, context.device, direction, sink);
  delaying_taps_.insert(context.tap);
}

void ConnectionManager::handle_message(const cm::Message& message) {
  MessageContext context = context_of(agent_.find_recipient(message));
  const bool is_request =
      message.mad.kind() == wire::Mad::Kind::req || message.mad.kind() == wire::Mad::Kind::sidr_req;
  if (const auto request =
          is_request && !context.tap ? cm::read_request(message.mad) : std::nullopt) {
    const auto listeners = ports.listeners(request->port_space, request->destination);
    // Drop the request, so that the peer retries it.
    if (listeners.empty() &&
        ports.expects_listener(os::now(), request->port_space, request->destination.port))
      return;
    for (const CmId* listener : listeners) {
      if (const auto device = find_receiver(listener->session.ports, message.route))
        context = {listener->session.tap, device->port->name};
    }
  }
  pass_through_tap(context, message, faults::Direction::in, inbound_sink_);
}

void ConnectionManager::send(const cm::Message& message) {
  const auto owner = message.sender ? owners_.find(*message.sender) : owners_.end();
  if (owner != owners_.end() && !owner->second->device.port->is_up) return;
  pass_through_tap(context_of(message.sender), message, faults::Direction::out, outbound_sink_);
}

/// Drops a REJ while a listener is expected, so that the request is retried.
void ConnectionManager::receive(const cm::Message& message) {
  const bool has_no_listener = message.mad.kind() == wire::Mad::Kind::rej &&
                               message.mad.get(wire::rej::kReason) == wire::rej::kInvalidServiceId;
  if (has_no_listener) {
    const auto owner = owners_.find(agent_.find_recipient(message).value_or(cm::CommId{}));
    if (owner != owners_.end() && owner->second->expects_listener(os::now())) return;
  }
  agent_.handle_message(os::now(), message);
}

Instant ConnectionManager::next_deadline() const {
  Instant first = std::min(agent_.next_deadline(), iwarp.next_deadline());
  for (const auto& tap : delaying_taps_) first = std::min(first, tap->next_deadline());
  return first;
}

void ConnectionManager::process_pending() {
  agent_.handle_timeouts(os::now());
  iwarp.handle_timeouts(os::now());
  for (const auto& tap : delaying_taps_) tap->release(os::now());
  auto& [messages, events] = agent_.outbox;
  while (!events.empty() || !messages.empty() || !loopback_queue_.empty()) {
    for (const cm::Event& event : std::exchange(events, {})) handle_event(event);
    for (const cm::Message& message : std::exchange(messages, {})) send(message);
    for (const cm::Message& message : std::exchange(loopback_queue_, {})) handle_message(message);
  }
  std::erase_if(delaying_taps_, [](const auto& tap) { return tap->next_deadline() == kNever; });
  std::erase_if(closing_, [this](const auto& each) {
    const cm::Connection* const connection = agent_.find(each.first);
    return connection == nullptr || connection->state() != cm::Connection::State::dreq_sent;
  });
}

void ConnectionManager::handle_event(const cm::Event& event) {
  if (event.kind == cm::Event::Kind::req_received)
    return handle_request(event.comm_id, *event.cause);
  const auto owner = owners_.find(event.comm_id);
  // As in the kernel, a program gets no events for an id that it has not accepted. Accepting fails.
  if (owner != owners_.end() && owner->second->uid != 0)
    owner->second->channel->push(to_ucma_event(*owner->second, event));
}

void ConnectionManager::handle_request(cm::CommId comm_id, const cm::Message& message) {
  const auto delivered = deliver_to_listener(comm_id, message);
  if (delivered) return;
  agent_.with(comm_id, [&](cm::Connection& connection) {
    connection.reject(os::now(), delivered.error().reason, {});
  });
  agent_.release(os::now(), comm_id);
}

tl::expected<void, ConnectionManager::RejectReason> ConnectionManager::deliver_to_listener(
    cm::CommId comm_id, const cm::Message& message) {
  const auto rejected = [](std::uint16_t reason) { return tl::unexpected{RejectReason{reason}}; };
  const auto request = cm::read_request(message.mad);
  if (!request || !has_valid_destination(*request, message.route))
    return rejected(wire::rej::kInvalidServiceId);
  for (CmId* listener : ports.listeners(request->port_space, request->destination)) {
    const auto device = find_receiver(listener->session.ports, message.route);
    if (!device) continue;
    const bool is_sidr = request->transport == Transport::ud;
    if (listener->transport != request->transport) return rejected(wire::rej::kInvalidTransport);
    if (!is_sidr && (request->mtu < IBV_MTU_256 || request->mtu > device->port->mtu))
      return rejected(wire::rej::kInvalidMtu);
    if (listener->backlog_left == 0) return rejected(wire::rej::kConsumerReject);
    const auto created = create_id(listener->session, *listener->channel, 0, listener->port_space,
                                   listener->transport);
    if (!created) return rejected(wire::rej::kConsumerReject);

    CmId& id = **created;
    id.source = request->destination;
    id.destination = request->source;
    id.device = *device;
    id.device.path.flow_label = request->path.flow_label;
    id.device.path.traffic_class = listener->traffic_class.value_or(request->path.traffic_class);
    id.leases = listener->leases;
    id.connection = comm_id;
    id.request = *request;
    id.remote_params = request->params;
    owners_[comm_id] = &id;
    report_connect_request(*listener, id);
    return {};
  }
  return rejected(wire::rej::kInvalidServiceId);
}

}  // namespace verbena::ucma
