#include "protocol/transport/responder.hpp"

#include <atomic>
#include <utility>

namespace verbena {
namespace {

using wire::Nak;
using wire::Operation;
using wire::Syndrome;

constexpr Duration kBetweenCnps = 50us;

enum class Arrival : std::uint8_t { execute, duplicate, nak_sequence, drop };

/// A gap earns one NAK. A NAK for every later packet would restart the sender each time.
constexpr Arrival classify(Psn got, Psn expected, bool nak_outstanding) {
  const std::int32_t gap = got.ahead_of(expected);
  if (gap == 0) return Arrival::execute;
  if (gap < 0) return Arrival::duplicate;
  return nak_outstanding ? Arrival::drop : Arrival::nak_sequence;
}

static_assert(classify(Psn{0xFF'FFFF}, Psn{0}, false) == Arrival::duplicate);
static_assert(classify(Psn{2}, Psn{0xFF'FFFF}, true) == Arrival::drop);

constexpr bool is_answered(Operation operation) {
  return operation != Operation::send && operation != Operation::write;
}

/// How each end learns of a request that ends the connection.
struct Report {
  Nak nak;
  ibv_event_type event;
};

constexpr Report report_for(Rejection::Kind kind) {
  switch (kind) {
    case Rejection::Kind::access:
      return {Nak::remote_access, IBV_EVENT_QP_ACCESS_ERR};
    case Rejection::Kind::operation:
      return {Nak::remote_operation, IBV_EVENT_QP_FATAL};
    default:
      return {Nak::invalid_request, IBV_EVENT_QP_REQ_ERR};
  }
}

}  // namespace

Responder::Responder(QpContext& qp) : qp_{qp}, expected_{qp.attributes.rq_psn}, assembler_{qp} {}

/// Many queue pairs never serve a read, and the depth can grow later, in SQD.
void Responder::fit_read_depth() {
  if (answers_.size() >= qp_.attributes.max_dest_rd_atomic) return;
  std::vector<Answer> larger(std::bit_ceil<std::size_t>(qp_.attributes.max_dest_rd_atomic));
  for (std::uint64_t index = oldest_answer(); index < next_answer_; ++index)
    larger[index & (larger.size() - 1)] = answer_at(index);
  answers_ = std::move(larger);
}

// Requests

void Responder::handle_request(const wire::Packet& packet) {
  if (fatal_) return qp_.count(Counter::dropped_qp_not_ready);
  switch (classify(packet.header.psn, expected_, is_nak_outstanding_)) {
    case Arrival::execute:
      is_nak_outstanding_ = false;
      owed_nak_.reset();
      if (auto verdict = execute(packet); !verdict) reject(std::move(verdict.error()));
      qp_.attributes.rq_psn = expected_.value();
      return;
    case Arrival::duplicate:
      return handle_duplicate(packet);
    case Arrival::nak_sequence:
      is_nak_outstanding_ = true;
      owed_nak_ = Syndrome::nak(Nak::sequence);
      [[fallthrough]];
    case Arrival::drop:
      return qp_.count(Counter::out_of_sequence);
  }
}

Verdict<> Responder::execute(const wire::Packet& packet) {
  const wire::OpcodeTraits& traits = packet.header.traits();
  if (is_answered(traits.operation)) return execute_answered(packet);
  VERBENA_CHECK(assembler_.place(packet));
  expected_ = expected_ + wire::packet_count(packet.size(), qp_.mtu());
  if (traits.last()) ++msn_;
  // Some requesters ask for no ACK of unsignaled work, and then time out waiting for one.
  owes_ack_ = owes_ack_ || packet.header.ack_requested || traits.last();
  return {};
}

Verdict<> Responder::execute_answered(const wire::Packet& packet) {
  if (assembler_.is_mid_message()) {
    return invalid_request("opcode {:#x} came in the middle of a message", packet.header.opcode);
  }
  if (fresh_answers_ >= qp_.attributes.max_dest_rd_atomic) {
    return invalid_request(
        "the peer has more reads and atomics outstanding than max_dest_rd_atomic "
        "({}); make that at least the peer's max_rd_atomic",
        qp_.attributes.max_dest_rd_atomic);
  }
  const Operation operation = packet.header.traits().operation;
  Answer answer{.operation = operation,
                .first = expected_,
                .packets = 1,
                .msn = msn_ + 1,
                .resumed_at = expected_,
                .is_fresh = true};
  if (operation == Operation::read) {
    VERBENA_CHECK(prepare_read(packet.header, answer));
    answer.packets = wire::packet_count(packet.header.length, qp_.mtu());
  } else {
    VERBENA_CHECK(run_atomic(packet, answer));
  }

  fit_read_depth();
  Answer& place = answer_at(next_answer_++);
  set_pending(place, false);
  place = answer;
  set_pending(place, true);
  ++fresh_answers_;
  ++msn_;
  expected_ = expected_ + answer.packets;
  owes_ack_ = false;  // The answer acknowledges all before it.
  qp_.count(Counter::requests_served);
  return {};
}

Verdict<> Responder::prepare_read(const wire::Header& header, Answer& answer) {
  auto accessor = remote_accessor(qp_, header.srq_number, IBV_ACCESS_REMOTE_READ);
  VERBENA_CHECK(accessor);
  if (header.length > limits::kMessageBytes) return invalid_request("a read is longer than 2 GiB");
  answer.domain = accessor->domain;
  answer.source = {header.address, header.length, header.rkey};
  if (header.length == 0) return {};
  auto extent = qp_.memory.keys.translate(answer.source, *accessor);
  if (!extent) return access_denied(extent.error());
  return {};
}

Verdict<> Responder::run_atomic(const wire::Packet& packet, Answer& answer) {
  const wire::Header& header = packet.header;
  const bool is_write = answer.operation == Operation::atomic_write;
  auto accessor = remote_accessor(qp_, header.srq_number,
                                  is_write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_ATOMIC);
  VERBENA_CHECK(accessor);
  if (header.address % sizeof(std::uint64_t) != 0) {
    return invalid_request("an atomic's address, {:#x}, is not a multiple of 8; align it",
                           header.address);
  }
  if (is_write && (packet.size() != sizeof(std::uint64_t) || header.length != packet.size())) {
    return invalid_request("an atomic write does not have 8 bytes");
  }
  auto word = qp_.memory.word(header.address, header.rkey, *accessor);
  if (!word) return access_denied(word.error());

  const std::atomic_ref target{**word};
  if (is_write) {
    target.store(big_endian(Reader{packet.payload}.take<std::uint64_t>()));  // As it was in memory.
  } else if (answer.operation == Operation::fetch_add) {
    answer.original = target.fetch_add(header.swap_or_add);
  } else {
    answer.original = header.compare;
    target.compare_exchange_strong(answer.original, header.swap_or_add);
  }
  return {};
}

void Responder::reject(Rejection rejection) {
  if (rejection.kind != Rejection::Kind::no_receive) {
    fatal_ = std::move(rejection);
    return;
  }
  is_nak_outstanding_ = true;
  owed_nak_ = Syndrome::rnr_nak(qp_.attributes.min_rnr_timer);
}

void Responder::handle_duplicate(const wire::Packet& packet) {
  const wire::Header& header = packet.header;
  const Operation operation = header.traits().operation;
  qp_.count(Counter::duplicate_requests);
  if (!is_answered(operation)) {
    owes_ack_ = true;
    return;
  }
  // One that is too old to be remembered was answered long ago, and is left at that.
  for (std::uint64_t index = oldest_answer(); index < next_answer_; ++index) {
    Answer& answer = answer_at(index);
    const auto skipped = static_cast<std::uint32_t>(header.psn.ahead_of(answer.first));
    if (answer.operation != operation || skipped >= answer.packets) continue;
    if (operation == Operation::read) {
      if (wire::packet_count(header.length, qp_.mtu()) > answer.packets - skipped) continue;
      answer.source = {header.address, header.length, header.rkey};
    }
    answer.resumed_at = header.psn;
    answer.sent = 0;
    first_pending_ = std::min(first_pending_, index);
    return set_pending(answer, true);
  }
}

void Responder::note_congestion(Instant now) {
  owes_becn_ = true;
  if (now < next_cnp_) return;
  owes_cnp_ = true;
  next_cnp_ = now + kBetweenCnps;
}

// Responses

void Responder::set_pending(Answer& answer, bool is_pending) {
  if (std::exchange(answer.is_pending, is_pending)) --pending_answers_;
  if (is_pending) {
    ++pending_answers_;
  } else if (std::exchange(answer.is_fresh, false)) {
    --fresh_answers_;
  }
}

Responder::Answer& Responder::oldest_pending() {
  first_pending_ = std::max(first_pending_, oldest_answer());
  while (!answer_at(first_pending_).is_pending) ++first_pending_;
  return answer_at(first_pending_);
}

Receiver::Owes Responder::owes() const {
  if (pending_answers_ > 0 || owed_nak_ || fatal_ || owes_cnp_) return Owes::response;
  return owes_ack_ ? Owes::acknowledgement : Owes::nothing;
}

Offer Responder::poll_transmit(const Carrier& carrier, wire::OutPacket& out) {
  if (std::exchange(owes_cnp_, false)) {
    qp_.count(Counter::cnps_sent);
    begin_packet(qp_, wire::kCnpOpcode, Psn{}, out);
    out.header.becn = true;
  } else if (pending_answers_ > 0) {
    make_answer(oldest_pending(), carrier, out);
  } else if (fatal_) {
    make_fatal_nak(expected_, *fatal_, out);
  } else if (owed_nak_) {
    const bool is_rnr = owed_nak_->kind() == Syndrome::Kind::rnr_nak;
    qp_.count(is_rnr ? Counter::rnr_naks_sent : Counter::sequence_naks_sent);
    make_acknowledgement(expected_, *std::exchange(owed_nak_, std::nullopt), out);
    owes_ack_ = false;
  } else if (std::exchange(owes_ack_, false)) {
    make_acknowledgement(expected_ - 1, credits(), out);
  } else {
    return Offer::nothing;
  }
  return Offer::last_of_burst;
}

void Responder::make_answer(Answer& answer, const Carrier& carrier, wire::OutPacket& out) {
  const bool has_word =
      answer.operation == Operation::compare_swap || answer.operation == Operation::fetch_add;
  const std::uint32_t size =
      std::min(answer.source.length - answer.sent, carrier.max_payload(qp_.mtu()));
  const bool last = answer.sent + size == answer.source.length;
  const Psn psn = answer.resumed_at + answer.sent / qp_.mtu();
  begin_packet(qp_,
               wire::opcode(service_of(qp_.type),
                            has_word ? Operation::atomic_acknowledge : Operation::read_response,
                            wire::position(answer.sent == 0, last)),
               psn, out);
  out.header.syndrome = credits();
  out.header.msn = answer.msn;
  out.header.original = answer.original;

  const Accessor peer{answer.domain, qp_.number, IBV_ACCESS_REMOTE_READ};
  if (answer.is_fresh) {
    auto found = qp_.memory.gather({&answer.source, 1}, answer.sent, size, peer, out.payload);
    if (!found) return make_fatal_nak(psn, access_denied(found.error()).value(), out);
  } else if (!qp_.memory.gather_again(answer.source, answer.sent, size, peer, out.payload)) {
    // A duplicate may come after its memory has rightly gone. Only the peer knows if it cares.
    make_acknowledgement(psn, Syndrome::nak(Nak::remote_access), out);
    return set_pending(answer, false);
  }
  answer.sent += size;
  if (last) set_pending(answer, false);
}

void Responder::make_acknowledgement(Psn psn, Syndrome syndrome, wire::OutPacket& out) {
  begin_packet(qp_, wire::opcode(service_of(qp_.type), Operation::acknowledge), psn, out);
  out.header.becn = std::exchange(owes_becn_, false);
  out.header.syndrome = syndrome;
  out.header.msn = msn_;
}

void Responder::make_fatal_nak(Psn psn, const Rejection& rejection, wire::OutPacket& out) {
  const Report report = report_for(rejection.kind);
  make_acknowledgement(psn, Syndrome::nak(report.nak), out);
  qp_.count(Counter::fatal_naks_sent);
  if (rejection.receive_status != IBV_WC_SUCCESS) {
    qp_.fail_receive({rejection.receive_status, rejection.reason});
  } else {
    qp_.fail(report.event, text("it refused a request from {}: {}", qp_.peer(), rejection.reason));
  }
  qp_.last_error = rejection.reason;
  if (qp_.witness != nullptr) qp_.witness->tell_about(qp_);
}

/// An SRQ's requests are not one peer's to count on.
Syndrome Responder::credits() {
  if (qp_.srq != nullptr || qp_.xrc_inboxes != nullptr) return Syndrome::ack(std::nullopt);
  return Syndrome::ack(qp_.inbox(0).queue->posted() + (qp_.holds_receive() ? 1 : 0));
}

}  // namespace verbena
