#include "fabric/daemon/ucma/tcp_calls.hpp"

#include <netinet/tcp.h>

#include <set>

#include "fabric/daemon/ucma/addressing.hpp"
#include "fabric/daemon/ucma/events.hpp"
#include "fabric/daemon/ucma/structures.hpp"
#include "os/clock.hpp"
#include "protocol/verbs/limits.hpp"

namespace verbena::ucma {
namespace {

namespace mpa = wire::mpa;

constexpr Duration kCallPatience = 13s;
constexpr Duration kBetweenDials = 50ms;
constexpr int kMaxUnheard = 1024;

// A silent peer is noticed in half a minute.
constexpr int kKeepaliveIdle = 15, kKeepaliveInterval = 5, kKeepaliveProbes = 3;

Result<os::Descriptor> make_tcp_socket(const os::SocketAddress& address) {
  VERBENA_TRY(socket,
              os::adopt(::socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                        "make a TCP socket"));
  os::set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  os::set_option(socket, SOL_IP, IP_FREEBIND, 1);
  os::set_option(socket, SOL_TCP, TCP_NODELAY, 1);
  os::set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  os::set_option(socket, SOL_TCP, TCP_KEEPIDLE, kKeepaliveIdle);
  os::set_option(socket, SOL_TCP, TCP_KEEPINTVL, kKeepaliveInterval);
  os::set_option(socket, SOL_TCP, TCP_KEEPCNT, kKeepaliveProbes);
  if (bind(socket.get(), address.get(), address.size()) == 0) return std::move(socket);
  return os::failed_to(
      text("bind to TCP port {}, which iWARP shares with all other programs", address.port()));
}

void set_traffic_class(const os::Descriptor& socket, const Identifier& id) {
  if (!id.traffic_class) return;
  os::set_option(socket, SOL_IP, IP_TOS, int{*id.traffic_class});
  os::set_option(socket, SOL_IPV6, IPV6_TCLASS, int{*id.traffic_class});
}

cm::Endpoint endpoint_of(const os::SocketAddress& address) {
  return {address.gid(), address.port()};
}

void say(const os::Descriptor& socket, const mpa::StartupFrame& greeting) {
  const auto frame = greeting.encode();  // A new connection always has room for it.
  send(socket.get(), frame.data(), frame.size(), MSG_NOSIGNAL);
}

/// Revision 1 tells no depths, and then the programs must agree on them by themselves.
cm::ConnectionParams terms_in(const mpa::StartupFrame& greeting) {
  const auto depth = [&](std::uint16_t mpa::StartupFrame::EnhancedData::*field) {
    return static_cast<std::uint8_t>(std::min<std::uint32_t>(
        greeting.enhanced ? *greeting.enhanced.*field : UINT16_MAX, limits::kReadDepth));
  };
  cm::ConnectionParams params{
      .responder_resources = depth(&mpa::StartupFrame::EnhancedData::inbound_reads),
      .initiator_depth = depth(&mpa::StartupFrame::EnhancedData::outbound_reads),
      .private_data = greeting.private_data};
  params.private_data.resize(std::min<std::size_t>(params.private_data.size(), UINT8_MAX));
  return params;
}

mpa::StartupFrame greeting_of(const Identifier& id) {
  const MpaOptions& options = id.device.port->mpa;
  return {.wants_markers = options.markers,
          .wants_crc = options.crc,
          .revision = static_cast<std::uint8_t>(options.revision_1 ? 1 : 2),
          .private_data = id.ours.private_data};
}

}  // namespace

TcpCalls::Calls::iterator TcpCalls::add(Identifier& id, os::Descriptor socket) {
  const auto call = calls_.emplace(std::piecewise_construct, std::tuple{&id}, std::tuple{});
  call->second.id = &id;
  call->second.socket = std::move(socket);
  return call;
}

void TcpCalls::enter(Calls::iterator call, Call::State state) {
  using enum Call::State;
  Call& it = call->second;
  it.state = state;
  it.deadline = kNever;
  // The program at the other end may take as long as it likes to accept.
  if (state == dialing || (state == hearing && it.id->state == Identifier::State::listening))
    set_deadline(it, kCallPatience);
  if (state == refused) set_deadline(it, kBetweenDials);
  it.watch.reset();
  // The end of a connection is reported only after its start, and an offer's only by accepting it.
  if (state == refused || state == offered || state == agreed || state == over) return;
  it.watch.emplace(
      loop_, it.socket.get(), [this, call] { on_ready(call); },
      state == dialing       ? EPOLLOUT
      : state == handed_over ? EPOLLRDHUP
                             : EPOLLIN);
}

void TcpCalls::set_deadline(Call& call, Duration wait) {
  call.deadline = os::now() + wait;
  next_deadline_ = std::min(next_deadline_, call.deadline);
}

void TcpCalls::on_ready(Calls::iterator call) {
  Call& it = call->second;
  if (it.state == Call::State::listening) return answer_ring(it);
  if (it.state == Call::State::hearing) return hear(call);
  if (it.state == Call::State::handed_over) return end(call, 0);
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(it.socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) return fail(call, error);
  say(it.socket, it.ours);
  enter(call, Call::State::hearing);
}

/// Reads no further than the greeting: what follows is for the process.
void TcpCalls::hear(Calls::iterator call) {
  Call& it = call->second;
  const std::size_t have = it.heard.size();
  it.heard.resize(std::min(StartupFrame::size_from(it.heard), StartupFrame::kMaxSize));
  const ssize_t size = recv(it.socket.get(), it.heard.data() + have, it.heard.size() - have, 0);
  if (size <= 0) return fail(call, size == 0 ? ECONNRESET : errno);
  it.heard.resize(have + static_cast<std::size_t>(size));
  if (it.heard.size() < std::min(StartupFrame::size_from(it.heard), StartupFrame::kMaxSize)) return;

  const bool is_incoming = it.id->state == Identifier::State::listening;
  const auto greeting = StartupFrame::parse(it.heard);
  if (!greeting || greeting->is_reply == is_incoming) return fail(call, EPROTO);
  it.theirs = *greeting;
  is_incoming ? offer(call) : conclude(call);
}

void TcpCalls::end(Calls::iterator call, int error) {
  Identifier& id = *call->second.id;
  id.channel->push(event_for(id, EventType::disconnected, -error));
  enter(call, Call::State::over);
}

void TcpCalls::fail(Calls::iterator call, int error) {
  Identifier& id = *call->second.id;
  if (id.state == Identifier::State::listening) {
    calls_.erase(call);
    return;
  }
  if (call->second.state == Call::State::handed_over) return end(call, error);
  if (error == ECONNREFUSED &&
      (id.expects_listener(os::now()) ||
       ports_.expects_listener(os::now(), id.port_space, id.destination.port)))
    return enter(call, Call::State::refused);
  const bool is_refused = error == ECONNREFUSED || error == ECONNRESET;
  const EventType type = is_refused        ? EventType::rejected
                         : error == EPROTO ? EventType::connect_error
                                           : EventType::unreachable;
  id.channel->push(
      event_for(id, type, -error,
                text("the iWARP connection to {} failed: {}; check that the server runs, with "
                     "--link iwarp, and that no firewall drops the port",
                     to_string(id.destination), os::describe_error(error))));
  enter(call, Call::State::over);
}

// The passive side

Result<> TcpCalls::listen(Identifier& id) {
  std::set<Gid> taken;
  for (auto [call, last] = calls_.equal_range(&id); call != last; ++call)
    taken.insert(os::SocketAddress::near_end(call->second.socket).gid());
  for (const Port& port : id.session.ports) {
    for (const GidEntry& entry : port.gids) {
      const bool is_wanted =
          id.device.port != nullptr
              ? entry.gid == id.device.path.source
              : entry.gid.is_ipv4() == id.source.address.is_ipv4() || !id.takes_only_its_family();
      if (!is_wanted || entry.gid.is_zero() || !taken.insert(entry.gid).second) continue;
      auto socket = make_tcp_socket({entry.gid, id.source.port, entry.interface_index});
      if (socket && ::listen(socket->get(), SOMAXCONN) != 0)
        socket = os::failed_to("listen on the TCP port");
      if (!socket && id.state != Identifier::State::listening) forget(id);
      VERBENA_CHECK(socket);
      set_traffic_class(*socket, id);
      enter(add(id, std::move(*socket)), Call::State::listening);
    }
  }
  return {};
}

/// The stranger who has been silent longest makes room, so that silent ones cannot shut others out.
void TcpCalls::answer_ring(Call& listener) {
  os::Descriptor socket = loop_.accept(listener.socket);
  if (!socket) return;
  enter(add(*listener.id, std::move(socket)), Call::State::hearing);
  const auto [first, last] = calls_.equal_range(listener.id);
  const auto is_unheard = [](const auto& each) {
    return each.second.state == Call::State::hearing;
  };
  if (std::count_if(first, last, is_unheard) > kMaxUnheard)
    calls_.erase(std::find_if(first, last, is_unheard));
}

void TcpCalls::offer(Calls::iterator call) {
  Identifier& listener = *call->second.id;
  const cm::Endpoint here = endpoint_of(os::SocketAddress::near_end(call->second.socket));
  const auto device = find_device(listener.session.ports, here.address);
  const auto created = device && listener.backlog_left > 0
                           ? create_identifier(listener.session, *listener.channel, 0,
                                               listener.port_space, listener.transport)
                           : refuse(ENOSPC, "");
  if (!created) return fail(call, ENOSPC);

  Identifier& id = **created;
  id.source = here;
  id.destination = endpoint_of(os::SocketAddress::far_end(call->second.socket));
  id.device = *device;
  id.theirs = terms_in(call->second.theirs);
  const auto moved = add(id, {});
  call->second.watch.reset();
  moved->second.socket = std::move(call->second.socket);
  moved->second.theirs = std::move(call->second.theirs);
  calls_.erase(call);
  enter(moved, Call::State::offered);
  announce(listener, id);
}

Result<TcpCalls::Calls::iterator> TcpCalls::find_offered(const Identifier& id) {
  const auto call = calls_.find(&id);
  if (call != calls_.end() && call->second.state == Call::State::offered) return call;
  return refuse(EINVAL, "the id has no request to answer");
}

Result<> TcpCalls::accept(Identifier& id, std::uint64_t uid, Answer& answer) {
  VERBENA_TRY(call, find_offered(id));
  const StartupFrame& theirs = call->second.theirs;
  StartupFrame& ours = call->second.ours = greeting_of(id);
  ours.is_reply = true;
  ours.wants_crc = ours.wants_crc || theirs.wants_crc;
  ours.revision = theirs.revision;
  id.ours.initiator_depth = std::min(id.ours.initiator_depth, id.theirs->responder_resources);
  if (theirs.enhanced) {
    const unsigned offered = theirs.enhanced->is_peer_to_peer ? theirs.enhanced->ready : 0U;
    const mpa::Ready ready = (offered & mpa::kByWrite) != 0  ? mpa::kByWrite
                             : (offered & mpa::kByRead) != 0 ? mpa::kByRead
                                                             : static_cast<mpa::Ready>(offered);
    ours.enhanced = {id.ours.responder_resources, id.ours.initiator_depth, ready != mpa::kNone,
                     ready};
  }
  say(call->second.socket, ours);
  id.uid = uid;
  id.channel->push(event_for(id, EventType::established));
  hand_over(call, answer);
  return {};
}

Result<> TcpCalls::reject(Identifier& id, Bytes private_data) {
  VERBENA_TRY(call, find_offered(id));
  const StartupFrame& theirs = call->second.theirs;
  say(call->second.socket,
      {.is_reply = true,
       .is_rejection = true,
       .revision = theirs.revision,
       .enhanced = theirs.enhanced ? std::optional{StartupFrame::EnhancedData{}} : std::nullopt,
       .private_data = {private_data.begin(), private_data.end()}});
  shutdown(call->second.socket.get(), SHUT_WR);
  enter(call, Call::State::over);
  return {};
}

// The active side

Result<> TcpCalls::connect(Identifier& id) {
  VERBENA_TRY(socket,
              make_tcp_socket({id.device.path.source, id.source.port, id.device.interface()}));
  set_traffic_class(socket, id);
  id.state = Identifier::State::connecting;
  const auto call = add(id, std::move(socket));
  StartupFrame& ours = call->second.ours = greeting_of(id);
  if (ours.revision == 2)
    ours.enhanced = {id.ours.responder_resources, id.ours.initiator_depth, true, mpa::kByWrite};
  dial(call);
  return {};
}

void TcpCalls::dial(Calls::iterator call) {
  const Identifier& id = *call->second.id;
  const os::SocketAddress to{id.device.path.destination, id.destination.port,
                             id.device.interface()};
  os::disconnect(call->second.socket);  // From an earlier attempt.
  const bool is_ringing =
      ::connect(call->second.socket.get(), to.get(), to.size()) == 0 || errno == EINPROGRESS;
  is_ringing ? enter(call, Call::State::dialing) : fail(call, errno);
}

void TcpCalls::conclude(Calls::iterator call) {
  Identifier& id = *call->second.id;
  const StartupFrame& theirs = call->second.theirs;
  if (!theirs.is_rejection && theirs.enhanced && theirs.enhanced->is_peer_to_peer &&
      theirs.enhanced->ready != mpa::kByWrite) {
    return fail(call, EPROTO);
  }
  id.theirs = terms_in(theirs);
  id.ours.initiator_depth = std::min(id.ours.initiator_depth, id.theirs->responder_resources);
  PendingEvent event = !theirs.is_rejection
                           ? event_for(id, EventType::established)
                           : event_for(id, EventType::rejected, -ECONNREFUSED,
                                       text("RDMA_CM_EVENT_REJECTED: the program at {} rejected it",
                                            to_string(id.destination)));
  event.response.param.conn = show_terms(*id.theirs, 0);
  id.channel->push(std::move(event));
  enter(call, theirs.is_rejection ? Call::State::over : Call::State::agreed);
}

// Both

void TcpCalls::brief(const Identifier& id, EventType event, Answer& answer) {
  const auto call = calls_.find(&id);
  if (call == calls_.end()) return;
  if (event == EventType::established && call->second.state == Call::State::agreed)
    hand_over(call, answer);
  if (event == EventType::disconnected)
    answer.reply.stream = {control::StreamEvent::Kind::ended, id.ours.qpn};
}

void TcpCalls::hand_over(Calls::iterator call, Answer& answer) {
  const Identifier& id = *call->second.id;
  const StartupFrame& ours = call->second.ours;
  const StartupFrame& theirs = call->second.theirs;
  const auto& settled = (id.is_passive ? ours : theirs).enhanced;
  const mpa::Agreement agreement{
      .is_initiator = !id.is_passive,
      .has_crc = ours.wants_crc || theirs.wants_crc,
      .sends_markers = theirs.wants_markers,
      .receives_markers = ours.wants_markers,
      .ready = settled && settled->is_peer_to_peer ? settled->ready : std::uint8_t{mpa::kNone},
      .inbound_reads = id.ours.responder_resources,
      .outbound_reads = id.ours.initiator_depth};
  answer.reply.stream = {control::StreamEvent::Kind::opened, id.ours.qpn, agreement};
  answer.descriptors = {call->second.socket.get()};
  enter(call, Call::State::handed_over);
}

Result<> TcpCalls::disconnect(Identifier& id) {
  const auto call = calls_.find(&id);
  if (call == calls_.end() || id.state != Identifier::State::connecting)
    return refuse(EINVAL, "the id has no connection");
  if (call->second.state >= Call::State::agreed) shutdown(call->second.socket.get(), SHUT_WR);
  if (call->second.state == Call::State::handed_over) set_deadline(call->second, kCallPatience);
  return {};
}

void TcpCalls::forget(Identifier& id) {
  const auto [first, last] = calls_.equal_range(&id);
  for (auto call = first; call != last; ++call) shutdown(call->second.socket.get(), SHUT_WR);
  calls_.erase(first, last);
}

void TcpCalls::handle_timeouts(Instant now) {
  if (now < next_deadline_) return;
  next_deadline_ = kNever;
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto call = next++;
    if (call->second.deadline <= now) {
      call->second.state == Call::State::refused ? dial(call) : fail(call, ETIMEDOUT);
    } else {
      next_deadline_ = std::min(next_deadline_, call->second.deadline);
    }
  }
}

}  // namespace verbena::ucma
