#pragma once

#include <map>

#include "adapter/device/progress.hpp"
#include "adapter/link/tcp_connection.hpp"
#include "protocol/transport/iwarp/stream.hpp"
#include "protocol/transport/queue_pair.hpp"

namespace verbena {

/// The iWARP connections of one process: what the Scheduler is to RoCE.
/// The engine's lock guards it.
class Streams {
 public:
  explicit Streams(os::Descriptor epoll) : epoll_{std::move(epoll)} {}

  /// Readable when a connection has something to do.
  int fd() const { return epoll_.get(); }

  /// Takes over a connection whose greetings are done, and puts the queue pair in RTS.
  void adopt(Instant now, QueuePair& qp, os::Descriptor socket,
             const wire::mpa::Agreement& agreement);
  /// Call after posting to a queue pair or changing its state. SQD closes its connection in good
  /// order, and ERR or RESET aborts it.
  void review(QueuePair& qp);
  /// The connection has ended. Takes in what came first, so that the program sees that first too.
  void finish(const QueuePair& qp);
  /// A port has come up again. While it was down, its connections sent nothing.
  void resume();
  /// Sends what has waited for the connection to settle, as before a close.
  void end_silence(const QueuePair& qp);
  /// The queue pair is being destroyed.
  void remove(const QueuePair& qp);

  void step(Instant now, Progress& progress);
  Instant next_deadline() const { return silences_.empty() ? kNever : silences_.begin()->first; }

 private:
  struct Connection {
    Connection(QueuePair& queue_pair, os::Descriptor socket, const wire::mpa::Agreement& agreement)
        : qp{queue_pair},
          tcp{std::move(socket)},
          stream{qp, agreement, tcp.segment_size(), tcp.peer()} {}

    QueuePair& qp;
    TcpConnection tcp;
    iwarp::Stream stream;
    bool awaits_room = false;
  };

  /// Returns whether there may be more.
  static bool receive(Connection& connection, Progress& progress);
  void transmit(Connection& connection);
  void settle(Connection& connection);
  bool watch(Connection& connection, int operation);
  void forget(const Connection& connection);

  os::Descriptor epoll_;
  std::map<const QueuePair*, Connection> connections_;
  std::multimap<Instant, const QueuePair*> silences_;  ///< By when they end.
};

}  // namespace verbena
