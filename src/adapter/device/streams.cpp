#include "adapter/device/streams.hpp"

namespace verbena {
namespace {

/// How many buffers one connection may fill before the others have their turn.
constexpr int kBuffersInTurn = 4;

/// How long an end waits before its first frame, unless it hears one.
Duration silence_for(const wire::mpa::Agreement& agreement, const TcpConnection& tcp) {
  constexpr Duration kInitiatorsLongest = 50ms;

  // A responder is to wait for the initiator. But Linux's siw may be waiting for us.
  if (!agreement.is_initiator) return 500ms;
  // siw loses a frame that comes on the heels of its reply. One that was slow to reply is slow
  // here.
  if (agreement.ready == wire::mpa::kNone) return kInitiatorsLongest;
  return std::min(tcp.time_since_output(), kInitiatorsLongest);
}

}  // namespace

void Streams::adopt(Instant now, QueuePair& qp, os::Descriptor socket,
                    const wire::mpa::Agreement& agreement) {
  Connection& connection =
      connections_.try_emplace(&qp, qp, std::move(socket), agreement).first->second;
  if (agreement.is_initiator || agreement.ready == wire::mpa::kNone)
    silences_.emplace(now + silence_for(agreement, connection.tcp), &qp);
  if (!watch(connection, EPOLL_CTL_ADD))
    qp.fail(IBV_EVENT_QP_FATAL, os::failed_to("watch its socket").value().reason);
  settle(connection);
}

bool Streams::watch(Connection& connection, int operation) {
  epoll_event event{.events = EPOLLIN | (connection.awaits_room ? EPOLLOUT : 0U),
                    .data = {.ptr = &connection}};
  return epoll_ctl(fd(), operation, connection.tcp.fd(), &event) == 0;
}

void Streams::forget(const Connection& connection) {
  epoll_ctl(fd(), EPOLL_CTL_DEL, connection.tcp.fd(), nullptr);
  std::erase_if(silences_, [&](const auto& each) { return each.second == &connection.qp; });
  connections_.erase(&connection.qp);
}

void Streams::review(QueuePair& qp) {
  const auto found = connections_.find(&qp);
  if (found == connections_.end()) return qp.settle();
  // New requests join a backlog, which moves when the socket has room.
  if (!found->second.awaits_room || qp.state() != IBV_QPS_RTS) settle(found->second);
}

void Streams::end_silence(const QueuePair& qp) {
  const auto found = connections_.find(&qp);
  if (found == connections_.end()) return;
  found->second.stream.end_silence();
  settle(found->second);
}

void Streams::finish(const QueuePair& qp) {
  const auto found = connections_.find(&qp);
  if (found == connections_.end()) return;
  for (Progress ignored; receive(found->second, ignored);) {
  }
  found->second.stream.on_closed(false, "it was not closed in time");
  settle(found->second);
}

void Streams::resume() {
  for (auto next = connections_.begin(); next != connections_.end();) settle(next++->second);
}

void Streams::remove(const QueuePair& qp) {
  const auto found = connections_.find(&qp);
  if (found == connections_.end()) return;
  found->second.tcp.close();  // Not a reset, which would lose the sends that have completed.
  forget(found->second);
}

void Streams::step(Instant now, Progress& progress) {
  while (next_deadline() <= now) end_silence(*silences_.extract(silences_.begin()).mapped());

  std::array<epoll_event, 16> events;
  const long count = syscall(SYS_epoll_pwait, fd(), events.data(), events.size(), 0, nullptr, 0);
  for (const epoll_event& event :
       std::span{events}.first(static_cast<std::size_t>(std::max(count, 0L)))) {
    Connection& connection = *static_cast<Connection*>(event.data.ptr);
    progress.has_worked = true;
    if ((event.events & ~EPOLLOUT) != 0) receive(connection, progress);
    settle(connection);
  }
}

bool Streams::receive(Connection& connection, Progress& progress) {
  auto& [qp, tcp, stream, awaits_room] = connection;
  if (tcp.fill()) {
    tcp.consume(stream.receive(tcp.input()));
    if (stream.has_served()) progress.served_one_sided = true;
    return qp.can_receive();
  }
  if (tcp.state() == TcpConnection::State::finished) {
    stream.on_closed(tcp.input().empty(), "it ended in the middle of a message");
  } else if (tcp.state() == TcpConnection::State::broken) {
    stream.on_closed(false, tcp.failure());
  }
  return false;
}

void Streams::transmit(Connection& connection) {
  auto& [qp, tcp, stream, awaits_room] = connection;
  bool has_more = qp.port.is_up;
  for (int buffers = 0; has_more && buffers < kBuffersInTurn; ++buffers) {
    if (!tcp.has_output()) tcp.commit(stream.produce(tcp.room()));
    has_more = tcp.has_output();
    if (has_more) stream.on_written(tcp.drain(stream.aligns_frames()));
    if (tcp.has_output()) break;
  }
  if (std::exchange(awaits_room, has_more) != has_more) watch(connection, EPOLL_CTL_MOD);
}

void Streams::settle(Connection& connection) {
  auto& [qp, tcp, stream, awaits_room] = connection;
  transmit(connection);
  qp.settle();
  if (qp.state() == IBV_QPS_RTS) return;
  if (stream.is_terminated()) transmit(connection);

  const bool is_orderly = qp.state() == IBV_QPS_SQD || stream.is_terminated() ||
                          tcp.state() == TcpConnection::State::finished;
  is_orderly ? tcp.close() : tcp.abort();
  if (qp.state() != IBV_QPS_SQD) forget(connection);
}

}  // namespace verbena
