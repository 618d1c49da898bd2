#include "fabric/daemon/ucma/commands.hpp"

#include "fabric/daemon/ucma/addressing.hpp"
#include "fabric/daemon/ucma/events.hpp"
#include "fabric/daemon/ucma/options.hpp"
#include "fabric/daemon/ucma/structures.hpp"
#include "os/unix_socket.hpp"

namespace verbena::ucma {
namespace {

using cm::Transport;
using State = Identifier::State;

constexpr std::uint32_t kMaxBacklog = 1024;

/// Newer than the headers that we may be built with. librdmacm uses it to post its own events.
constexpr std::uint32_t kWriteEventCommand = 24;
struct WriteEvent {
  std::uint32_t id, reserved, event, status;
  std::uint64_t argument;
};

/// One command, on one channel.
class Command {
 public:
  Command(Switchboard& switchboard, Session& session, Channel& channel, Bytes body, Answer& answer)
      : switchboard_{switchboard},
        session_{session},
        channel_{channel},
        body_{body},
        answer_{answer} {}

  Result<> run(std::uint32_t code) {
    switch (code) {
      case RDMA_USER_CM_CMD_CREATE_ID:
        return create(body<rdma_ucm_create_id>());
      case RDMA_USER_CM_CMD_GET_EVENT:
        return get_event();
      case RDMA_USER_CM_CMD_MIGRATE_ID:
        return migrate(body<rdma_ucm_migrate_id>());
      case RDMA_USER_CM_CMD_LEAVE_MCAST:
        return leave(body<rdma_ucm_destroy_id>());
      case RDMA_USER_CM_CMD_DESTROY_ID:
        return on_id(&Command::destroy);
      case RDMA_USER_CM_CMD_BIND_IP:
        return on_id(&Command::bind);
      case RDMA_USER_CM_CMD_RESOLVE_IP:
        return on_id(&Command::resolve_address);
      case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
        return on_id(&Command::resolve_route);
      case RDMA_USER_CM_CMD_QUERY_ROUTE:
        return on_id(&Command::query_route);
      case RDMA_USER_CM_CMD_INIT_QP_ATTR:
        return on_id(&Command::query_qp_attributes);
      case RDMA_USER_CM_CMD_SET_OPTION:
        return find(body<rdma_ucm_set_option>().id, channel_).and_then([this](Identifier* id) {
          return set_option(*id, body<rdma_ucm_set_option>());
        });
      case RDMA_USER_CM_CMD_LISTEN:
        return on_id(&Command::listen);
      case RDMA_USER_CM_CMD_CONNECT:
        return on_id(&Command::connect);
      case RDMA_USER_CM_CMD_ACCEPT:
        return on_id(&Command::accept);
      case RDMA_USER_CM_CMD_REJECT:
        return on_id(&Command::reject);
      case RDMA_USER_CM_CMD_NOTIFY:
        return on_id(&Command::notify);
      case RDMA_USER_CM_CMD_DISCONNECT:
        return on_id(&Command::disconnect);
      case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
        return on_id(&Command::join);
      case kWriteEventCommand:
        return on_id(&Command::write_event);
      // librdmacm tries this once, to learn whether addresses may be AF_IB. Its error needs no
      // word.
      case RDMA_USER_CM_CMD_BIND:
        return refuse(EAFNOSUPPORT, "");
      default:
        return refuse(EOPNOTSUPP, "command {} is for InfiniBand addresses; use IP addresses", code);
    }
  }

 private:
  /// Older libraries send shorter structures. What they leave out is zero.
  template <class Body>
  Body body() const {
    Body value{};
    std::memcpy(&value, body_.data(), std::min(body_.size(), sizeof value));
    return value;
  }

  template <class Response>
  Result<> respond(const Response& response) {
    answer_.reply.data = bytes_of(response);
    return {};
  }

  Result<Identifier*> find(std::uint32_t handle, const Channel& channel) {
    const auto found = session_.identifiers.find(handle);
    if (found != session_.identifiers.end() && found->second.channel == &channel)
      return &found->second;
    return refuse(ENOENT, "the channel has no id {}; do not use one after destroying it", handle);
  }

  template <class Body>
  Result<> on_id(Result<> (Command::*handler)(Identifier&, const Body&)) {
    const auto wanted = body<Body>();
    VERBENA_TRY(id, find(wanted.id, channel_));
    return (this->*handler)(*id, wanted);
  }

  // Ids and events

  Result<> create(const rdma_ucm_create_id& wanted) {
    VERBENA_TRY(transport, transport_for(wanted));
    if (session_.ports[0].is_iwarp() && transport != Transport::rc) {
      return refuse(
          EOPNOTSUPP,
          "iWARP has only reliable connections; use RDMA_PS_TCP, or leave out --link iwarp");
    }
    VERBENA_TRY(id, create_identifier(session_, channel_, wanted.uid, wanted.ps, transport));
    return respond(rdma_ucm_create_id_resp{id->handle});
  }

  Result<> destroy(Identifier& id, const rdma_ucm_destroy_id& /*wanted*/) {
    const rdma_ucm_destroy_id_resp response{id.events_reported};
    switchboard_.destroy(id);
    return respond(response);
  }

  Result<> get_event() {
    const auto event = channel_.pop();
    if (!event) return refuse(EAGAIN, "");
    ++(event->membership != nullptr ? event->membership->events_reported
                                    : event->owner->events_reported);
    if (event->newcomer != nullptr) ++event->owner->backlog_left;
    answer_.reply.text = {event->explanation};
    if (event->owner->is_iwarp())
      switchboard_.calls.brief(*event->owner, static_cast<EventType>(event->response.event),
                               answer_);
    return respond(event->response);
  }

  Result<> write_event(Identifier& id, const WriteEvent& wanted) {
    PendingEvent event =
        event_for(id, static_cast<EventType>(wanted.event), static_cast<int>(wanted.status));
    std::memcpy(&event.response.param, &wanted.argument, sizeof wanted.argument);
    channel_.push(std::move(event));
    return {};
  }

  Result<> migrate(const rdma_ucm_migrate_id& wanted) {
    const auto old = session_.channels.find(wanted.fd);
    if (old == session_.channels.end()) return refuse(EINVAL, "the id's old channel is closed");
    VERBENA_TRY(id, find(wanted.id, old->second));
    id->channel = &channel_;
    for (PendingEvent& event :
         old->second.extract([&](const PendingEvent& each) { return each.owner == id; })) {
      if (event.newcomer != nullptr) event.newcomer->channel = &channel_;
      channel_.push(std::move(event));
    }
    answer_.reply.is_old_channel_dry = old->second.has_run_dry();
    return respond(rdma_ucm_migrate_resp{id->events_reported});
  }

  // Addresses

  Result<> bind_to(Identifier& id, const cm::Endpoint& source) {
    VERBENA_CHECK(expect_state(id, State::idle, "it is bound already"));
    VERBENA_TRY(device, is_wildcard(session_.ports, source)
                            ? Binding{}
                            : find_device(session_.ports, source.address));
    id.source = source;
    id.device = device;
    if (auto claimed = switchboard_.ports.claim(id); !claimed) {
      id.device = {};
      return claimed;
    }
    id.state = State::bound;
    return {};
  }

  Result<> bind(Identifier& id, const rdma_ucm_bind_ip& wanted) {
    VERBENA_TRY(source, read_address(&wanted.addr));
    Result<> bound = bind_to(id, source);
    // Libraries bind to each address in turn, with no port, to learn which of them have a device.
    if (!bound && bound.error().code == ENODEV && source.port == 0) bound.error().reason.clear();
    return bound;
  }

  Result<> resolve_address(Identifier& id, const rdma_ucm_resolve_ip& wanted) {
    VERBENA_TRY(destination, read_address(&wanted.dst_addr));
    const bool is_ipv4 = destination.address.is_ipv4();
    if (id.state == State::idle) {
      const cm::Endpoint any{is_ipv4 ? Gid::from_ipv4(0) : Gid{}};
      VERBENA_TRY(source,
                  wanted.src_addr.sin6_family == AF_UNSPEC ? any : read_address(&wanted.src_addr));
      VERBENA_CHECK(bind_to(id, source));
    }
    VERBENA_CHECK(expect_state(id, State::bound, "its address is resolved already"));
    if (id.source.address.is_ipv4() != is_ipv4)
      return refuse(EINVAL, "the source and destination are of different families");
    if (destination.is_any()) {
      destination.address = !id.source.is_any() ? id.source.address
                            : is_ipv4           ? Gid::from_ipv4(INADDR_LOOPBACK)
                                                : Gid::from_bytes(in6addr_loopback.s6_addr);
    }

    const auto resolved = resolve(session_.ports, id.source, destination.address);
    if (!resolved) {
      channel_.push(event_for(id, EventType::address_error, -resolved.error().code,
                              "RDMA_CM_EVENT_ADDR_ERROR: " + resolved.error().reason));
      return {};
    }
    id.source.address = resolved->source;
    id.destination = destination;
    id.device = resolved->device;
    id.state = State::resolved;
    channel_.push(event_for(id, EventType::address_resolved));
    return {};
  }

  Result<> resolve_route(Identifier& id, const rdma_ucm_resolve_route& /*wanted*/) {
    VERBENA_CHECK(
        expect_state(id, State::resolved, "resolve its address first, and its route once"));
    id.device.path.traffic_class = id.traffic_class.value_or(0);
    id.state = State::routed;
    channel_.push(event_for(id, EventType::route_resolved));
    return {};
  }

  Result<> query_route(Identifier& id, const rdma_ucm_query& /*wanted*/) {
    return respond(describe_route(id));
  }

  Result<> query_qp_attributes(Identifier& id, const rdma_ucm_init_qp_attr& wanted) {
    VERBENA_TRY(attributes, qp_attributes(id, wanted.qp_state));
    return respond(attributes);
  }

  // Connections

  Result<> listen(Identifier& id, const rdma_ucm_listen& wanted) {
    if (id.state == State::idle) VERBENA_CHECK(bind_to(id, {Gid::from_ipv4(0)}));
    VERBENA_CHECK(expect_state(id, State::bound, "a listener can only be bound"));
    VERBENA_CHECK(switchboard_.ports.check_can_listen(id));
    VERBENA_CHECK(id.is_iwarp() ? switchboard_.calls.listen(id) : switchboard_.open_wire(id));
    id.backlog_left = wanted.backlog == 0 ? kMaxBacklog : std::min(wanted.backlog, kMaxBacklog);
    id.state = State::listening;
    return {};
  }

  /// Takes a program's terms as the id's own.
  static Result<> set_terms(Identifier& id, const rdma_ucm_conn_param& parameters,
                            std::size_t room) {
    if (parameters.valid == 0)
      return refuse(EINVAL, "there are no connection parameters; pass some");
    VERBENA_TRY(params, read_terms(parameters, room));
    params.receive_psn = id.ours.receive_psn;
    params.guid = id.device.port->guid;
    id.ours = std::move(params);
    return {};
  }

  Result<> connect(Identifier& id, const rdma_ucm_connect& wanted) {
    VERBENA_CHECK(
        expect_state(id, State::routed, "resolve its address and route first, and connect once"));
    id.asked_at = os::now();
    if (id.is_iwarp()) {
      VERBENA_CHECK(set_terms(id, wanted.conn_param, UINT8_MAX));
      return switchboard_.calls.connect(id);
    }
    VERBENA_CHECK(set_terms(id, wanted.conn_param, cm::max_request_private_data(id.transport)));
    VERBENA_CHECK(switchboard_.open_wire(id));
    id.request = {.port_space = id.port_space,
                  .source = id.source,
                  .destination = id.destination,
                  .transport = id.transport,
                  .path = id.device.path,
                  .mtu = static_cast<std::uint8_t>(id.device.port->mtu),
                  .ack_timeout = id.ack_timeout.value_or(kDefaultAckTimeout),
                  .retry_count = std::min(wanted.conn_param.retry_count, cm::kMaxRetryCount),
                  .params = id.ours};
    switchboard_.connect(id);
    return {};
  }

  /// The active side also accepts, with no parameters, to say that its queue pair is ready.
  Result<> accept(Identifier& id, const rdma_ucm_accept& wanted) {
    if (id.is_iwarp() && id.is_passive) {
      VERBENA_CHECK(set_terms(id, wanted.conn_param, UINT8_MAX));
      return switchboard_.calls.accept(id, wanted.uid, answer_);
    }
    if (!id.is_passive)
      return switchboard_.act(
          id, [](cm::Connection& connection, Instant) { return connection.send_rtu(); });
    VERBENA_CHECK(set_terms(id, wanted.conn_param, cm::max_reply_private_data(id.transport)));
    VERBENA_CHECK(switchboard_.act(id, [&](cm::Connection& connection, Instant now) {
      return connection.accept(now, cm::make_reply(id.transport, id.ours));
    }));
    id.uid = wanted.uid;
    return {};
  }

  Result<> reject(Identifier& id, const rdma_ucm_reject& wanted) {
    if (id.is_iwarp())
      return switchboard_.calls.reject(id, {wanted.private_data, wanted.private_data_len});
    const std::uint16_t reason =
        wanted.reason == 0 ? std::uint16_t{wire::rej::kConsumerReject} : wanted.reason;
    const std::size_t room = cm::max_reject_private_data(id.transport);
    if ((reason != wire::rej::kConsumerReject && reason != wire::rej::kVendorOptionNotSupported) ||
        wanted.private_data_len > room) {
      return refuse(EINVAL, "a rejection has reason 28 or 35, and up to {} bytes of private data",
                    room);
    }
    return switchboard_.act(id, [&](cm::Connection& connection, Instant now) {
      return connection.reject(now, reason, {wanted.private_data, wanted.private_data_len});
    });
  }

  Result<> notify(Identifier& id, const rdma_ucm_notify& wanted) {
    if (wanted.event != IBV_EVENT_COMM_EST)
      return refuse(EINVAL, "the only event to tell of is IBV_EVENT_COMM_EST");
    bool was_established = false;
    auto notified = switchboard_.act(id, [&](cm::Connection& connection, Instant) {
      was_established = connection.state() == cm::Connection::State::established;
      return connection.notify();
    });
    return was_established ? refuse(EISCONN, "") : notified;
  }

  /// Programs disconnect on every way out, so it is no error if there is nothing left to end.
  Result<> disconnect(Identifier& id, const rdma_ucm_disconnect& /*wanted*/) {
    if (id.is_iwarp()) return switchboard_.calls.disconnect(id);
    return switchboard_.act(id, [](cm::Connection& connection, Instant now) {
      connection.disconnect(now);
      return true;
    });
  }

  // Multicast. Joining only names the group: librdmacm then attaches the queue pair to it.

  Result<> join(Identifier& id, const rdma_ucm_join_ip_mcast& wanted) {
    if (id.transport != Transport::ud || id.device.port == nullptr) {
      return refuse(
          EINVAL,
          "only a UD id with a device can join; use RDMA_PS_UDP, and bind or resolve it first");
    }
    VERBENA_TRY(group, read_address(&wanted.addr));
    VERBENA_TRY(path, path_to_group(id.device, group.address));
    const auto handle = session_.numbers.take();
    if (!handle) return refuse(ENOMEM, "the process has too many ids and groups; leave some");

    PendingEvent event = event_for(id, EventType::multicast_join);
    event.response.uid = wanted.uid;
    event.response.id = *handle;
    event.response.param.ud =
        show_datagram_terms({.qpn = kMulticastQpn, .qkey = kUdpQkey}, *id.device.port, path);
    event.membership = &(session_.memberships[*handle] = {&id});
    channel_.push(std::move(event));
    return respond(rdma_ucm_create_id_resp{*handle});
  }

  Result<> leave(const rdma_ucm_destroy_id& wanted) {
    const auto found = session_.memberships.find(wanted.id);
    if (found == session_.memberships.end() || found->second.owner->channel != &channel_) {
      return refuse(ENOENT, "the id is not in that group");
    }
    const rdma_ucm_destroy_id_resp response{found->second.events_reported};
    channel_.extract([&](const PendingEvent& event) { return event.membership == &found->second; });
    session_.memberships.erase(found);
    session_.numbers.give_back(wanted.id);
    return respond(response);
  }

  Switchboard& switchboard_;
  Session& session_;
  Channel& channel_;
  Bytes body_;
  Answer& answer_;
};

}  // namespace

Answer run_command(Switchboard& switchboard, Session& session, std::uint32_t channel,
                   Bytes command) {
  const auto found = session.channels.find(channel);
  rdma_ucm_cmd_hdr header{};
  if (found == session.channels.end() || command.size() < sizeof header) {
    return {control::refusal({EINVAL, "it is not a command for an open channel"})};
  }
  std::memcpy(&header, command.data(), sizeof header);
  Answer answer;
  const Result<> result =
      Command{switchboard, session, found->second, command.subspan(sizeof header), answer}.run(
          header.cmd);
  if (!result) answer.reply = control::refusal(result.error());
  switchboard.settle();
  answer.reply.messages_lost = std::exchange(session.tap->messages_lost, 0);
  answer.reply.is_channel_dry = found->second.has_run_dry();
  return answer;
}

void close_channel(Switchboard& switchboard, Session& session, std::uint32_t channel) {
  const Channel* const closing = &session.channels.at(channel);
  std::vector<std::uint32_t> handles;
  for (const auto& [handle, id] : session.identifiers) {
    if (id.channel == closing) handles.push_back(handle);
  }
  for (const std::uint32_t handle : handles) {
    // A listener takes its unseen requests with it.
    if (const auto id = session.identifiers.find(handle); id != session.identifiers.end())
      switchboard.destroy(id->second);
  }
  session.channels.erase(channel);
}

}  // namespace verbena::ucma
