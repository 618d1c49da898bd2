#include "lab/trace/ledger.hpp"

namespace verbena::trace {
namespace {

/// No sender goes back this far. A PSN that seems to is a new start, with a reused QP number.
constexpr std::int32_t kLongestStepBack = 1 << 18;
constexpr std::uint32_t kSmallestMtu = 256;

void erase_through(std::set<std::int64_t>& places, std::int64_t last) {
  places.erase(places.begin(), places.upper_bound(last));
}

Turn turn_of_repeat(const Packet& packet) {
  return packet.is_duplicated() || !packet.is_reliable() ? Turn::duplicate : Turn::retransmitted;
}

}  // namespace

Ledger::Entry Ledger::enter_request(const Packet& packet, std::uint32_t mtu) {
  if (requests_.empty()) newest_ = packet.header.psn.value();
  const Place place = place_of(packet.header.psn);
  const bool is_new = !requests_.contains(place) && !is_within_read(place, mtu);
  const Turn turn = turn_of_request(packet, place, is_new);
  newest_ = std::max(newest_, place);
  quiet_since_ = packet.time;
  if (turn == Turn::duplicate) return {turn, is_new};

  ++requests_.try_emplace(place, Request{&packet}).first->second.attempts;
  if (turn == Turn::retransmitted) {
    nak_ = nullptr;
    going_back_at_ = place + 1;
  }
  if (packet.is_reliable()) {
    if (!packet.traits().has_payload() ||
        packet.traits().operation == wire::Operation::atomic_write)
      responses_due_.insert(place);
    else if (place > acknowledged_)
      acks_due_.insert(place);
  }
  return {turn, is_new};
}

Ledger::Entry Ledger::enter_response(const Packet& packet) {
  if (requests_.empty()) return {};  // The capture began after the request.
  const Place place = place_of(packet.header.psn);
  quiet_since_ = packet.time;
  Entry entry;
  if (packet.traits().operation != wire::Operation::acknowledge) {
    entry.is_new = responses_.insert(place).second;
    if (!entry.is_new) entry.turn = turn_of_repeat(packet);
  } else if (place > newest_ + (packet.is_nak() ? 1 : 0) && !is_within_read(place, kSmallestMtu)) {
    entry.turn = Turn::stray;
  }
  if (packet.is_lost()) return entry;
  nak_ = packet.is_nak() ? &packet : nullptr;
  if (entry.turn != Turn::stray) settle(packet, place);
  return entry;
}

std::optional<Wait> Ledger::oldest_wait() const {
  const auto place = oldest_due();
  if (!place) return std::nullopt;
  const Request& request = requests_.at(*place);
  return Wait{request.packet, request.attempts, nak_, quiet_since_};
}

Ledger::Place Ledger::place_of(Psn psn) const {
  const std::int32_t step = psn.ahead_of(Psn{static_cast<std::uint32_t>(newest_)});
  return newest_ + step + (step < -kLongestStepBack ? kMax24Bits + 1 : 0);
}

/// Whether the place is inside an earlier read: a requester asks again only for what it lacks.
bool Ledger::is_within_read(Place place, std::uint32_t mtu) const {
  const auto next = requests_.lower_bound(place);
  if (mtu == 0 || next == requests_.begin()) return false;
  const auto& [start, earlier] = *std::prev(next);
  return earlier.packet->traits().operation == wire::Operation::read &&
         place < start + wire::packet_count(earlier.packet->header.length, mtu);
}

Turn Ledger::turn_of_request(const Packet& packet, Place place, bool is_new) const {
  if (!is_new) return turn_of_repeat(packet);
  if (place >= newest_) return Turn::in_order;
  // A capture at the receiver never saw the attempt that was lost, but it saw the NAK.
  const bool was_asked_for =
      (nak_ != nullptr && nak_->header.psn == packet.header.psn) || place == going_back_at_;
  return was_asked_for && !packet.is_held_back() ? Turn::retransmitted : Turn::late;
}

std::optional<Ledger::Place> Ledger::oldest_due() const {
  if (acks_due_.empty() && responses_due_.empty()) return std::nullopt;
  const auto first = [](const auto& due) { return due.empty() ? INT64_MAX : *due.begin(); };
  return std::min(first(acks_due_), first(responses_due_));
}

void Ledger::settle(const Packet& response, Place place) {
  if (response.is_fatal_nak()) {  // The requester flushes its queue.
    acks_due_.clear();
    responses_due_.clear();
    return;
  }
  acknowledged_ = std::max(acknowledged_, response.is_nak() ? place - 1 : place);
  erase_through(acks_due_, acknowledged_);
  if (response.traits().operation != wire::Operation::acknowledge && response.traits().last())
    erase_through(responses_due_, place);
}

}  // namespace verbena::trace
