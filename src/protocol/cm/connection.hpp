#pragma once

#include <deque>

#include "base/address_vector.hpp"
#include "base/time.hpp"
#include "protocol/wire/mad.hpp"

namespace verbena::cm {

/// Our communication ID for an exchange.
enum class Handle : std::uint32_t {};

/// The way to the other end's connection manager.
struct Way {
  AddressVector av;
  bool is_wire = false;

  Way reversed() const;
};

struct Message {
  Way way;
  wire::Mad mad;
  std::optional<Handle> sender;  ///< Of one in the outbox, unless it answers a stranger.
};

struct Event {
  enum class Kind : std::uint8_t {
    request,      ///< Answer it with accept() or reject().
    reply,        ///< Answer it with confirm() or reject(), unless it ends a lookup.
    established,  ///< On the passive side.
    rejected,
    unanswered,    ///< A request or a reply was sent again and again in vain.
    disconnected,  ///< With no message if our own disconnect request went unanswered.
    time_wait_over,
  };

  Handle handle;
  Kind kind;
  std::optional<Message> cause;
};

/// What the state machines have to send, and to tell their owners.
struct Outbox {
  std::deque<Message> messages;
  std::deque<Event> events;
};

/// One end of a connection, or of a UD service lookup, which is a connection's first two messages.
///
///     active:   request_sent -> reply_received -> established
///     passive:  request_received -> reply_sent -> established
///     either:   established -> disconnect_sent or disconnect_received -> time_wait -> closed
///
/// A call that its state does not allow returns false and does nothing.
class Connection {
 public:
  enum class State : std::uint8_t {
    request_sent,
    request_received,
    reply_sent,
    reply_received,
    established,
    disconnect_sent,
    disconnect_received,
    time_wait,  ///< Over, but still answering duplicates.
    closed,
  };

  /// The active end, which sends `request`.
  Connection(Outbox& outbox, Handle handle, Instant now, const Message& request);
  /// The passive end, for a request that has come.
  Connection(Outbox& outbox, Handle handle, const Message& request);

  State state() const { return state_; }
  const Way& way() const { return way_; }
  /// The other end's ID, once known.
  std::uint32_t peer_id() const { return peer_id_; }
  bool is_released() const { return is_released_; }
  Instant deadline() const { return deadline_; }

  bool accept(Instant now, wire::Mad reply);
  bool confirm();
  bool reject(Instant now, std::uint16_t reason, Bytes private_data);
  /// The queue pair has had a packet, which says as much as a lost RTU would have.
  bool notify();
  bool disconnect(Instant now);
  /// The owner has gone. Tells the peer, and raises no more events.
  void release(Instant now);

  void handle(Instant now, const Message& message);
  void handle_timeout(Instant now);

 private:
  bool is_lookup() const { return request_.kind() == wire::Mad::Kind::lookup_request; }
  bool is_handshaking() const { return state_ < State::established; }
  wire::Mad addressed(wire::Mad mad) const;
  wire::Mad compose(wire::Mad::Kind kind) const { return addressed(wire::Mad{kind}); }

  void send(const wire::Mad& mad) { outbox_.messages.push_back({way_, mad, handle_}); }
  void send_until_answered(Instant now, State state, const wire::Mad& mad);
  void send_last(Instant now, const wire::Mad& mad);
  void rest_in(State state);
  void enter_time_wait(Instant now);
  void raise(Event::Kind kind, const std::optional<Message>& cause = std::nullopt);

  void handle_repeat(const wire::Mad& repeat);
  void handle_reply(Instant now, const Message& message);
  void handle_receipt(Instant now, const wire::Mad& receipt);
  void handle_disconnect_request(Instant now, const Message& message);

  Outbox& outbox_;
  Handle handle_;
  Way way_;
  wire::Mad request_;
  State state_;
  std::uint32_t peer_id_ = 0;
  Qpn peer_qpn_ = 0;
  std::uint64_t transaction_;
  std::optional<wire::Mad> last_sent_;
  Instant deadline_ = kNever;
  unsigned sends_ = 0;
  bool was_connected_ = false;
  bool is_released_ = false;
};

}  // namespace verbena::cm
