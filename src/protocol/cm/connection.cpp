#include "protocol/cm/connection.hpp"

#include <algorithm>
#include <utility>

namespace verbena::cm {
namespace {

using wire::About;
using wire::Mad;
using Kind = Mad::Kind;

// A message goes 16 times, as from Linux, but at shorter intervals: about 13 seconds in all.
constexpr unsigned kMaxSends = 16;
constexpr Duration kFirstWait = 50ms;
constexpr Duration kLongestWait = 1s;
/// Nobody waits for the outcome, so a dead process's peer is told only this many times.
constexpr unsigned kMaxSendsOnceReleased = 4;

/// Longer than the longest wait, so that a repeat of a lost last word finds it here.
constexpr Duration kTimeWait = 3s;

/// How long the reply to a disconnect request waits for the owner to stop its queue pair. Linux
/// waits for ever, and leaves the other end to time out.
constexpr Duration kDisconnectGrace = 500ms;

constexpr std::uint8_t kServiceTimeout = 24;  // What Linux asks for: 69 s.

}  // namespace

Way Way::reversed() const {
  Way back = *this;
  std::swap(back.av.source, back.av.destination);
  std::swap(back.av.source_lid, back.av.destination_lid);
  return back;
}

Connection::Connection(Outbox& outbox, Handle handle, Instant now, const Message& request)
    : outbox_{outbox},
      handle_{handle},
      way_{request.way},
      request_{request.mad},
      state_{State::request_sent},
      transaction_{static_cast<std::uint32_t>(handle)} {
  request_.set(wire::kSenderId, static_cast<std::uint32_t>(handle)).set_transaction(transaction_);
  send_until_answered(now, State::request_sent, request_);
}

Connection::Connection(Outbox& outbox, Handle handle, const Message& request)
    : outbox_{outbox},
      handle_{handle},
      way_{request.way.reversed()},
      request_{request.mad},
      state_{State::request_received},
      peer_id_{request_.get(wire::kSenderId)},
      peer_qpn_{request_.get(wire::request::kQpn)},
      transaction_{request_.transaction()} {
  way_.av.hop_limit = UINT8_MAX;  // What is left of the peer's may not reach back.
  raise(Event::Kind::request, request);
}

Mad Connection::addressed(Mad mad) const {
  mad.set_transaction(transaction_);
  if (mad.kind() == Kind::lookup_reply) {
    return mad.set(wire::lookup_reply::kRequestId, peer_id_)
        .set(wire::lookup_reply::kServiceId,
             request_.get<std::uint64_t>(wire::lookup_request::kServiceId));
  }
  return mad.set(wire::kSenderId, static_cast<std::uint32_t>(handle_))
      .set(wire::kReceiverId, peer_id_);
}

void Connection::send_until_answered(Instant now, State state, const Mad& mad) {
  state_ = state;
  last_sent_ = mad;
  sends_ = 1;
  deadline_ = now + kFirstWait;
  send(mad);
}

void Connection::send_last(Instant now, const Mad& mad) {
  last_sent_ = mad;
  send(mad);
  enter_time_wait(now);
}

void Connection::rest_in(State state) {
  state_ = state;
  deadline_ = kNever;
}

void Connection::enter_time_wait(Instant now) {
  state_ = State::time_wait;
  deadline_ = now + kTimeWait;
}

void Connection::raise(Event::Kind kind, const std::optional<Message>& cause) {
  if (!is_released_) outbox_.events.push_back({handle_, kind, cause});
}

// What the owner does

bool Connection::accept(Instant now, Mad reply) {
  if (state_ != State::request_received) return false;
  is_lookup() ? send_last(now, addressed(reply))
              : send_until_answered(now, State::reply_sent, addressed(reply));
  return true;
}

bool Connection::confirm() {
  if (state_ != State::reply_received) return false;
  last_sent_ = compose(Kind::ready);
  send(*last_sent_);
  rest_in(State::established);
  return true;
}

bool Connection::reject(Instant now, std::uint16_t reason, Bytes private_data) {
  if (!is_handshaking()) return false;
  if (is_lookup()) {
    using namespace wire::lookup_reply;
    if (state_ != State::request_received) return false;
    send_last(
        now, compose(Kind::lookup_reply)
                 .set(kStatus, reason == wire::reject::kInvalidServiceId ? kUnsupported : kRejected)
                 .set(kPrivateData, private_data));
    return true;
  }
  using namespace wire::reject;
  const About about = state_ == State::request_received ? About::request
                      : state_ == State::reply_received ? About::reply
                                                        : About::other;
  Mad error = compose(Kind::reject)
                  .set(kAbout, static_cast<unsigned>(about))
                  .set(kReason, reason)
                  .set(kPrivateData, private_data);
  if (state_ == State::request_sent) {
    // We do not know the peer's ID yet, so Linux finds the connection by our GUID.
    error.set(kReason, kTimeout)
        .set(kInfoSize, 8)
        .set(kGuidInfo, request_.get<std::uint64_t>(wire::request::kGuid));
  }
  send_last(now, error);
  // As in Linux, a request that nobody listened for is forgotten, and its repeat is judged afresh.
  if (reason == kInvalidServiceId) rest_in(State::closed);
  return true;
}

bool Connection::notify() {
  if (state_ != State::reply_sent) return false;
  rest_in(State::established);
  raise(Event::Kind::established);
  return true;
}

bool Connection::disconnect(Instant now) {
  if (state_ == State::disconnect_received) {
    send_last(now, compose(Kind::disconnect_reply));
    return true;
  }
  if (state_ != State::established) return false;
  was_connected_ = true;
  transaction_ = 1ULL << 32 | static_cast<std::uint32_t>(handle_);
  send_until_answered(
      now, State::disconnect_sent,
      compose(Kind::disconnect_request).set(wire::disconnect_request::kReceiverQpn, peer_qpn_));
  return true;
}

void Connection::release(Instant now) {
  is_released_ = true;
  if (!reject(now, wire::reject::kConsumer, {}) && !disconnect(now) && is_handshaking())
    rest_in(State::closed);
}

// What the peer does

void Connection::handle(Instant now, const Message& message) {
  switch (message.mad.kind()) {
    case Kind::request:
    case Kind::lookup_request:
      return handle_repeat(message.mad);
    case Kind::reply:
    case Kind::lookup_reply:
      return state_ == State::request_sent ? handle_reply(now, message)
                                           : handle_repeat(message.mad);
    case Kind::receipt:
      return handle_receipt(now, message.mad);
    case Kind::ready:
      notify();
      return;
    case Kind::reject:
      if (state_ > State::disconnect_sent || is_lookup()) return;
      raise(state_ == State::disconnect_sent ? Event::Kind::disconnected : Event::Kind::rejected,
            message);
      last_sent_.reset();
      return enter_time_wait(now);
    case Kind::disconnect_request:
      return handle_disconnect_request(now, message);
    case Kind::disconnect_reply:
      if (state_ != State::disconnect_sent) return;
      raise(Event::Kind::disconnected, message);
      return enter_time_wait(now);
  }
}

/// The peer has not heard our answer, or we have none yet.
void Connection::handle_repeat(const Mad& repeat) {
  const bool is_reply = repeat.kind() == Kind::reply;
  if (state_ == (is_reply ? State::reply_received : State::request_received)) {
    if (is_lookup()) return;
    send(compose(Kind::receipt)
             .set(wire::receipt::kAbout,
                  static_cast<unsigned>(is_reply ? About::reply : About::request))
             .set(wire::receipt::kServiceTimeout, kServiceTimeout));
  } else if (last_sent_ && (last_sent_->kind() == Kind::reject ||
                            last_sent_->kind() == (is_reply ? Kind::ready : Kind::lookup_reply))) {
    if (repeat.kind() != Kind::lookup_reply) send(*last_sent_);
  }
}

void Connection::handle_reply(Instant now, const Message& message) {
  const Mad& reply = message.mad;
  if (is_lookup() != (reply.kind() == Kind::lookup_reply)) return;
  if (is_lookup()) {
    const bool is_found = reply.get(wire::lookup_reply::kStatus) == wire::lookup_reply::kFound;
    raise(is_found ? Event::Kind::reply : Event::Kind::rejected, message);
    return enter_time_wait(now);
  }
  peer_id_ = reply.get(wire::kSenderId);
  peer_qpn_ = reply.get(wire::reply::kQpn) | reply.get(wire::reply::kXrcQpn);
  rest_in(State::reply_received);
  raise(Event::Kind::reply, message);
}

/// The peer is alive, so its program may take as long as it likes.
void Connection::handle_receipt(Instant now, const Mad& receipt) {
  const auto about = receipt.get<About>(wire::receipt::kAbout);
  if (about == About::other ||
      state_ != (about == About::request ? State::request_sent : State::reply_sent))
    return;
  sends_ = 1;
  deadline_ = now + kLongestWait;
}

void Connection::handle_disconnect_request(Instant now, const Message& message) {
  if (is_lookup() || (is_handshaking() && state_ != State::reply_sent)) return;
  transaction_ = message.mad.transaction();
  if (state_ >= State::time_wait) return send(compose(Kind::disconnect_reply));
  if (state_ == State::disconnect_received) return;

  was_connected_ = true;
  raise(Event::Kind::disconnected, message);
  const bool have_crossed = state_ == State::disconnect_sent;
  if (have_crossed) return send_last(now, compose(Kind::disconnect_reply));
  state_ = State::disconnect_received;
  deadline_ = now + kDisconnectGrace;
}

void Connection::handle_timeout(Instant now) {
  if (state_ == State::time_wait) {
    if (was_connected_) raise(Event::Kind::time_wait_over);
    return rest_in(State::closed);
  }
  if (state_ == State::disconnect_received) return send_last(now, compose(Kind::disconnect_reply));
  if (sends_ < (is_released_ ? kMaxSendsOnceReleased : kMaxSends)) {
    deadline_ = now + std::min(kFirstWait * (1 << sends_++), kLongestWait);
    return send(*last_sent_);
  }
  raise(state_ == State::disconnect_sent ? Event::Kind::disconnected : Event::Kind::unanswered);
  if (!reject(now, wire::reject::kTimeout, {})) enter_time_wait(now);
}

}  // namespace verbena::cm
