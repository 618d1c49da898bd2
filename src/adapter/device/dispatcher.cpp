#include "adapter/device/dispatcher.hpp"

#include "protocol/verbs/rates.hpp"
#include "protocol/wire/network_header.hpp"

namespace verbena {
namespace {

// As a Load's cost: a queue pair's turn, and one call's share for one kind of traffic.
constexpr std::uint64_t kTurnCost = Load{48 * KiB}.cost();
constexpr std::uint64_t kBatchCost = Load{256 * KiB}.cost();

constexpr Duration kRetryFullRing = 1ms;  // In case the reader's wake-up is missed.
constexpr Duration kDatagramPatience = 100ms;

/// A socket takes both our peer's requests and the answers to our own reads, and Linux gives a
/// quarter of its buffer back late. More than 1 MiB in flight only adds delay.
std::uint64_t window_for(const Route::Traits& traits) {
  if (traits.socket_bytes == 0) return Carrier::Traits{}.window;
  return std::min<std::uint64_t>(traits.socket_bytes * 3 / 8, 1 * MiB);
}

/// Of a FairLine: the precedence bits of the traffic class or, on InfiniBand, the service level.
unsigned class_of(const Envelope& envelope) {
  return envelope.source_lid != 0 ? envelope.service_level % 8U : envelope.traffic_class / 32U;
}

/// For queue pairs that no longer belong to a port.
Counters uncounted;

}  // namespace

Dispatcher::Lane::Lane(Route& way, Congestion algorithm)
    : route{way},
      is_wire{way.traits().is_wire},
      carrier{{way.traits().train_bytes, way.traits().min_timeout, window_for(way.traits())},
              is_wire ? algorithm : Congestion::none} {}

Dispatcher::Dispatcher(Slot slot, std::uint32_t seed, Router& router)
    : slot_{slot}, router_{router}, seats_(kQpsPerSlot), next_seat_{seed % kQpsPerSlot} {}

Dispatcher::~Dispatcher() {
  for (QueuePair* qp : queue_pairs()) remove(*qp);
}

void Dispatcher::set_detour(Detour* detour) {
  detour_ = detour;
  for (auto& [route, lane] : lanes_)
    lane.carrier.set_train_bytes(detour != nullptr ? 0 : route->traits().train_bytes);
}

// Queue pairs

Result<> Dispatcher::add(QueuePair& qp, Counters& port_counters) {
  if (seats_taken_ == limits::kQueuePairs) {
    return refuse(ENOMEM, "a process can have {} QPs; destroy some", limits::kQueuePairs);
  }
  do {
    next_seat_ = (next_seat_ + 1) % kQpsPerSlot;
  } while (seats_[next_seat_]);
  seats_[next_seat_] = std::make_unique<Seat>(qp);
  ++seats_taken_;
  qp.number = first_qpn_of(slot_) + next_seat_;
  qp.ordinal = ++ever_added_;
  qp.port_counters = &port_counters;
  return {};
}

void Dispatcher::remove(QueuePair& qp) {
  qp.halt();
  qp.port_counters = &uncounted;
  qp.witness = nullptr;
  if (find(qp.number)->is_stalled) --stalled_senders_;
  seats_[qp.number % kQpsPerSlot].reset();
  --seats_taken_;
}

Dispatcher::Seat* Dispatcher::find(Qpn qpn) const {
  return slot_of(qpn) == slot_ ? seats_[qpn % kQpsPerSlot].get() : nullptr;
}

QueuePair* Dispatcher::queue_pair(Qpn qpn) const {
  const Seat* const seat = find(qpn);
  return seat != nullptr ? &seat->qp : nullptr;
}

bool Dispatcher::has(const QueuePair& qp) const { return queue_pair(qp.number) == &qp; }

std::vector<QueuePair*> Dispatcher::queue_pairs() const {
  std::vector<QueuePair*> all;
  for (auto seat = seats_.begin(); all.size() < seats_taken_; ++seat) {
    if (*seat) all.push_back(&(*seat)->qp);
  }
  return all;
}

void Dispatcher::review(QueuePair& qp) {
  Seat& seat = *find(qp.number);
  if (std::exchange(seat.rate_limit, qp.attributes.rate_limit) != seat.rate_limit) [[unlikely]] {
    seat.sender.pacer = {};
    seat.sender.is_paused = false;
  }
  review(seat);
}

/// Puts a queue pair in the lines, and on the timer, that its state now calls for.
void Dispatcher::review(Seat& seat) {
  QueuePair& qp = seat.qp;
  qp.settle();

  const Sender* const sender = qp.sender();
  const bool has_work = sender != nullptr && sender->has_work();
  const bool is_stalled = sender != nullptr && !has_work && sender->is_stalled();
  if (std::exchange(seat.is_stalled, is_stalled) != is_stalled)
    stalled_senders_ += is_stalled ? 1 : -1;
  if (has_work && !seat.sender.is_paused) {
    wait_in(seat, sender->destination(), qp.is_reliable() ? kRequests : kDatagrams, seat.sender);
  } else {
    seat.sender.place.leave();
  }

  const auto owes = qp.receiver() != nullptr ? qp.receiver()->owes() : Receiver::Owes::nothing;
  if (owes != Receiver::Owes::nothing && !seat.receiver.is_paused) {
    wait_in(seat, {&qp.attributes.path, qp.attributes.dest_qp_num},
            owes == Receiver::Owes::response ? kAnswers : kAcks, seat.receiver);
  } else {
    seat.receiver.place.leave();
  }

  Instant deadline = sender != nullptr ? sender->next_deadline() : kNever;
  for (const Ticket* ticket : {&seat.sender, &seat.receiver}) {
    if (ticket->is_paused) deadline = std::min(deadline, ticket->pacer.paused_until());
  }
  if (deadline < seat.timer) {
    seat.timer = deadline;
    timers_.emplace(deadline, qp.number);
  }
}

Dispatcher::Lane& Dispatcher::lane_for(Seat& seat, Destination destination) {
  const auto& [envelope, qpn] = destination;
  if (seat.lane == nullptr || seat.lane_slot != slot_of(qpn) || seat.lane_envelope != *envelope) {
    Route& route = router_.route(seat.qp.port, *envelope, qpn);
    seat.lane = &lanes_.try_emplace(&route, route, seat.qp.port.congestion).first->second;
    if (detour_ != nullptr) seat.lane->carrier.set_train_bytes(0);
    seat.lane_envelope = *envelope;
    seat.lane_slot = slot_of(qpn);
  }
  return *seat.lane;
}

void Dispatcher::wait_in(Seat& seat, Destination destination, Traffic traffic, Ticket& ticket) {
  Lane& lane = lane_for(seat, destination);
  WaitingLine<Seat>& line = lane.lines[traffic].line(class_of(*destination.envelope));
  if (std::exchange(ticket.line, &line) != &line) ticket.place.leave();
  line.join(ticket.place);
  ready_.join(lane.place);
}

// Receiving, and time

bool Dispatcher::handle_packet(Instant now, const wire::Packet& packet) {
  if (packet.header.destination != kMulticastQpn) [[likely]] {
    Seat* const seat = find(packet.header.destination);
    if (seat == nullptr) return false;
    seat->qp.handle_packet(now, packet);
    review(*seat);
    return true;
  }
  const auto group = groups.find(packet.envelope->destination);
  if (group == groups.end()) return false;
  for (QueuePair* member : group->second) {
    member->handle_packet(now, packet);
    review(*member);
  }
  return true;
}

void Dispatcher::handle_timeouts(Instant now) {
  while (!timers_.empty() && timers_.top().first <= now) {
    const auto [deadline, qpn] = timers_.top();
    timers_.pop();
    Seat* const seat = find(qpn);
    if (seat == nullptr || seat->timer != deadline) continue;
    seat->timer = kNever;
    for (Ticket* ticket : {&seat->sender, &seat->receiver})
      ticket->is_paused = ticket->pacer.paused_until() > now;
    if (Sender* const sender = seat->qp.sender()) {
      sender->handle_timeout(now, seat->lane->route.is_peer_behind(seat->mark));
    }
    review(*seat);
  }
}

Instant Dispatcher::next_deadline() const {
  if (!ready_.empty()) return Instant{};
  return std::min(retry_at_, timers_.empty() ? kNever : timers_.top().first);
}

bool Dispatcher::owes_responses() const {
  return std::ranges::any_of(lanes_, [](const auto& each) {
    return !each.second.lines[kAcks].empty() || !each.second.lines[kAnswers].empty();
  });
}

// Sending

bool Dispatcher::transmit(Instant now, Acks acks) {
  while (!unfinished_.empty()) ready_.join(unfinished_.pop().place);
  retry_at_ = kNever;
  std::uint64_t spent = 0;
  while (!ready_.empty()) {
    Lane& lane = ready_.front();
    spent += serve(now, lane, acks);
    lane.place.leave();
    if (!std::ranges::all_of(lane.lines, &FairLine<Seat>::empty)) unfinished_.join(lane.place);
  }
  return spent > 0;
}

std::uint64_t Dispatcher::serve(Instant now, Lane& lane, Acks acks) {
  std::uint64_t spent = 0;
  // The kind that gets at scarce room first goes last next time.
  for (unsigned first = lane.first_served, i = 0; i < kAcks; ++i) {
    const auto traffic = static_cast<Traffic>((first + i) % kAcks);
    if (lane.lines[traffic].empty()) continue;
    if (spent == 0) lane.first_served = traffic + 1U;
    spent += serve_line(now, lane, traffic);
  }
  if (!lane.lines[kAcks].empty()) {
    lane.has_held_acks =
        acks == Acks::may_wait_once && lane.is_wire && spent == 0 && !lane.has_held_acks;
    if (lane.has_held_acks) {
      retry_at_ = now;
    } else {
      spent += serve_line(now, lane, kAcks);
    }
  }
  if (spent > 0) lane.route.flush();
  return spent;
}

std::uint64_t Dispatcher::serve_line(Instant now, Lane& lane, Traffic traffic) {
  FairLine<Seat>& lines = lane.lines[traffic];
  std::uint64_t spent = 0;
  while (!lines.empty()) {
    if (spent >= kBatchCost) {
      retry_at_ = now;
      break;
    }
    WaitingLine<Seat>& line = lines.choose();
    Seat& seat = line.front();
    const std::optional<std::uint64_t> cost = take_turn(now, lane, traffic, seat);
    if (!cost) break;
    spent += *cost;
    lines.charge(*cost);
    line.pop();
    review(seat);
  }
  return spent;
}

/// Returns the cost of what was sent, or nothing if the way was closed from the start.
std::optional<std::uint64_t> Dispatcher::take_turn(Instant now, Lane& lane, Traffic traffic,
                                                   Seat& seat) {
  QueuePair& qp = seat.qp;
  const bool is_sender = traffic == kRequests || traffic == kDatagrams;
  std::optional<std::uint64_t> spent;
  while (true) {
    const Passage way = passage(now, lane, traffic);
    if (way == Passage::closed) return spent;
    const Offer offer = is_sender ? qp.sender()->poll_transmit(now, lane.carrier, packet_)
                                  : qp.receiver()->poll_transmit(lane.carrier, packet_);
    if (offer == Offer::nothing) return spent.value_or(0);

    if ((packet_.envelope->static_rate | seat.rate_limit) != 0) [[unlikely]]
      pace(now, seat, is_sender);
    send(now, lane, seat, way, is_sender);
    spent = spent.value_or(0) + Load{packet_.payload.size(), 1}.cost();
    if ((is_sender ? seat.sender : seat.receiver).is_paused) return spent;

    // Each datagram may be for another route, and there is only ever one acknowledgement.
    const bool has_more =
        traffic == kRequests ? qp.sender()->has_work() : traffic == kAnswers && qp.can_receive();
    if (!has_more || (offer == Offer::last_of_burst && *spent >= kTurnCost)) return spent;
  }
}

void Dispatcher::send(Instant now, Lane& lane, Seat& seat, Passage way, bool is_sender) {
  QueuePair& qp = seat.qp;
  if (way == Passage::discard) return qp.count(Counter::dropped_ring_full);
  if (!qp.port.is_up) return qp.count(Counter::dropped_port_down);
  detour_ != nullptr ? detour_->send(now, qp, lane.route, packet_) : lane.route.send(packet_);
  if (is_sender) seat.mark = lane.route.mark();
  qp.count(Counter::packets_sent);
  qp.count(Counter::bytes_sent, packet_.payload.size());
  if (lane.is_wire) qp.count(Counter::wire_packets_sent);
}

/// The static rate holds for all that a queue pair sends, and the rate limit for its requests.
void Dispatcher::pace(Instant now, Seat& seat, bool is_sender) {
  const int megabits = find_rate(&Rate::rate, packet_.envelope->static_rate).megabits;
  double bits_per_second = kNoLimit;
  if (megabits > 0) bits_per_second = megabits * 1e6;
  if (is_sender && seat.rate_limit != 0)
    bits_per_second = std::min(bits_per_second, seat.rate_limit * 1e3);
  const std::uint32_t size = packet_.payload.size();
  const std::uint64_t headers =
      wire::packet_count(size, packet_.mtu) * (wire::kBthSize + wire::kIcrcSize);

  Ticket& ticket = is_sender ? seat.sender : seat.receiver;
  ticket.pacer.charge(now, size + headers, bits_per_second / 8);
  ticket.is_paused = ticket.pacer.paused_until() > now;
  // Otherwise the requester would take its own pause for the peer's silence.
  if (ticket.is_paused && is_sender && seat.qp.is_reliable()) packet_.header.ack_requested = true;
}

Dispatcher::Passage Dispatcher::passage(Instant now, Lane& lane, Traffic traffic) {
  if (traffic == kRequests) {
    if (lane.carrier.is_full()) return Passage::closed;
    if (lane.carrier.paused_until() > now) {
      retry_at_ = std::min(retry_at_, lane.carrier.paused_until());
      return Passage::closed;
    }
  }
  if ((detour_ == nullptr || detour_->has_room()) &&
      lane.route.has_room(traffic == kAcks ? Route::Need::acknowledgement
                                           : Route::Need::any_packet)) {
    if (traffic != kAcks) lane.full_since = kNever;
    return Passage::open;
  }
  lane.full_since = std::min(lane.full_since, now);
  if (traffic == kDatagrams && now - lane.full_since > kDatagramPatience) return Passage::discard;
  retry_at_ = std::min(retry_at_, now + kRetryFullRing);
  return Passage::closed;
}

}  // namespace verbena
