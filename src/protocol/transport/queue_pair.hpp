#pragma once

#include <memory>

#include "protocol/transport/roles.hpp"

namespace verbena {

/// A queue pair of any service: its context, and the sender and receiver that its state calls for.
/// It decides which packets are its own. After any call, call settle() and then ask what it has to
/// send. The engine's lock guards it.
class QueuePair : public QpContext {
 public:
  using QpContext::QpContext;

  /// Takes on attributes that `attributes.changed()` has returned.
  void apply(const QpAttributes& next);

  void handle_packet(Instant now, const wire::Packet& packet);

  /// Brings the queue pair in line with its state: flushes, and lets go of what has stopped.
  void settle();

  /// Stops all work where it stands, with no completions.
  void halt();

  QpSnapshot snapshot();

  /// Null in a state that does not send, or does not receive.
  Sender* sender() const { return sender_.get(); }
  Receiver* receiver() const { return receiver_.get(); }

  Instant last_request_time;  ///< When a request last came.

 private:
  void handle_notification(Instant now, const wire::Packet& packet);
  bool admits(const wire::Packet& packet);
  bool follows_migration(const wire::Packet& packet);
  void start_receiving();
  void start_sending();

  std::unique_ptr<Sender> sender_;
  std::unique_ptr<Receiver> receiver_;
  bool awaits_first_packet_ = false;
};

}  // namespace verbena
