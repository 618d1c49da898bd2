#include "adapter/device/scheduler.hpp"

#include "protocol/verbs/rates.hpp"
#include "protocol/wire/network_header.hpp"

namespace verbena {
namespace {

// As a Load's cost: a queue pair's turn, and one call's share for one kind of traffic.
constexpr std::uint64_t kTurnCost = Volume{48 * KiB}.cost();
constexpr std::uint64_t kBatchCost = Volume{256 * KiB}.cost();

constexpr Duration kRetryFullRing = 1ms;  // In case the reader's wake-up is missed.
constexpr Duration kDatagramPatience = 100ms;

/// A socket takes both our peer's requests and the answers to our own reads, and Linux gives a
/// quarter of its buffer back late. More than 1 MiB in flight only adds delay.
std::uint64_t window_for(const Route::Traits& traits) {
  if (traits.socket_bytes == 0) return SendWindow::Traits{}.window;
  return std::min<std::uint64_t>(traits.socket_bytes * 3 / 8, 1 * MiB);
}

/// Of a RoundRobin: the precedence bits of the traffic class or, on InfiniBand, the service level.
unsigned class_of(const AddressVector& av) {
  return av.source_lid != 0 ? av.service_level % 8U : av.traffic_class / 32U;
}

/// For queue pairs that no longer belong to a port.
Counters uncounted;

}  // namespace

Scheduler::Lane::Lane(Route& way, Congestion algorithm)
    : route{way},
      is_wire{way.traits().is_wire},
      window{{way.traits().max_gso_bytes, way.traits().min_timeout, window_for(way.traits())},
             is_wire ? algorithm : Congestion::none} {}

Scheduler::Scheduler(Slot slot, std::uint32_t seed, Router& router)
    : slot_{slot}, router_{router}, seats_(kQpsPerSlot), next_seat_{seed % kQpsPerSlot} {}

Scheduler::~Scheduler() {
  for (QueuePair* qp : queue_pairs()) remove(*qp);
}

void Scheduler::set_filter(PacketFilter* filter) {
  filter_ = filter;
  for (auto& [route, lane] : lanes_)
    lane.window.set_max_gso_bytes(filter != nullptr ? 0 : route->traits().max_gso_bytes);
}

// Queue pairs

Result<> Scheduler::add(QueuePair& qp, Counters& port_counters) {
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

void Scheduler::remove(QueuePair& qp) {
  qp.halt();
  qp.port_counters = &uncounted;
  qp.peer_query = nullptr;
  if (find(qp.number)->is_stalled) --stalled_senders_;
  seats_[qp.number % kQpsPerSlot].reset();
  --seats_taken_;
}

Scheduler::Seat* Scheduler::find(Qpn qpn) const {
  return slot_of(qpn) == slot_ ? seats_[qpn % kQpsPerSlot].get() : nullptr;
}

QueuePair* Scheduler::queue_pair(Qpn qpn) const {
  const Seat* const seat = find(qpn);
  return seat != nullptr ? &seat->qp : nullptr;
}

bool Scheduler::has(const QueuePair& qp) const { return queue_pair(qp.number) == &qp; }

std::vector<QueuePair*> Scheduler::queue_pairs() const {
  std::vector<QueuePair*> all;
  for (auto seat = seats_.begin(); all.size() < seats_taken_; ++seat) {
    if (*seat) all.push_back(&(*seat)->qp);
  }
  return all;
}

void Scheduler::review(QueuePair& qp) {
  Seat& seat = *find(qp.number);
  if (std::exchange(seat.rate_limit, qp.attributes.rate_limit) != seat.rate_limit) [[unlikely]] {
    seat.sender.pacer = {};
    seat.sender.is_paused = false;
  }
  review(seat);
}

/// Puts a queue pair in the lines, and on the timer, that its state now calls for.
void Scheduler::review(Seat& seat) {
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
    seat.sender.place.unlink();
  }

  const auto owes = qp.receiver() != nullptr ? qp.receiver()->owes() : Receiver::Owes::nothing;
  if (owes != Receiver::Owes::nothing && !seat.receiver.is_paused) {
    wait_in(seat, {&qp.attributes.path, qp.attributes.dest_qp_num},
            owes == Receiver::Owes::response ? kAnswers : kAcks, seat.receiver);
  } else {
    seat.receiver.place.unlink();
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

Scheduler::Lane& Scheduler::lane_for(Seat& seat, Destination destination) {
  const auto& [av, qpn] = destination;
  if (seat.lane == nullptr || seat.lane_slot != slot_of(qpn) || seat.route_av != *av) {
    Route& route = router_.route(seat.qp.port, *av, qpn);
    seat.lane = &lanes_.try_emplace(&route, route, seat.qp.port.congestion).first->second;
    if (filter_ != nullptr) seat.lane->window.set_max_gso_bytes(0);
    seat.route_av = *av;
    seat.lane_slot = slot_of(qpn);
  }
  return *seat.lane;
}

void Scheduler::wait_in(Seat& seat, Destination destination, Traffic traffic, Ticket& ticket) {
  Lane& lane = lane_for(seat, destination);
  IntrusiveList<Seat>& line = lane.lines[traffic].line(class_of(*destination.av));
  if (std::exchange(ticket.line, &line) != &line) ticket.place.unlink();
  line.push_back(ticket.place);
  ready_.push_back(lane.place);
}

// Receiving, and time

bool Scheduler::handle_packet(Instant now, const wire::Packet& packet) {
  if (packet.header.destination != kMulticastQpn) [[likely]] {
    Seat* const seat = find(packet.header.destination);
    if (seat == nullptr) return false;
    seat->qp.handle_packet(now, packet);
    review(*seat);
    return true;
  }
  const auto group = groups.find(packet.av->destination);
  if (group == groups.end()) return false;
  for (QueuePair* member : group->second) {
    member->handle_packet(now, packet);
    review(*member);
  }
  return true;
}

void Scheduler::handle_timeouts(Instant now) {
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

Instant Scheduler::next_deadline() const {
  if (!ready_.empty()) return Instant{};
  return std::min(retry_at_, timers_.empty() ? kNever : timers_.top().first);
}

bool Scheduler::owes_responses() const {
  return std::ranges::any_of(lanes_, [](const auto& each) {
    return !each.second.lines[kAcks].empty() || !each.second.lines[kAnswers].empty();
  });
}

// Sending

bool Scheduler::transmit(Instant now, Acks acks) {
  while (!unfinished_.empty()) ready_.push_back(unfinished_.pop_front().place);
  retry_at_ = kNever;
  std::uint64_t spent = 0;
  while (!ready_.empty()) {
    Lane& lane = ready_.front();
    spent += serve(now, lane, acks);
    lane.place.unlink();
    if (!std::ranges::all_of(lane.lines, &RoundRobin<Seat>::empty))
      unfinished_.push_back(lane.place);
  }
  return spent > 0;
}

std::uint64_t Scheduler::serve(Instant now, Lane& lane, Acks acks) {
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

std::uint64_t Scheduler::serve_line(Instant now, Lane& lane, Traffic traffic) {
  RoundRobin<Seat>& lines = lane.lines[traffic];
  std::uint64_t spent = 0;
  while (!lines.empty()) {
    if (spent >= kBatchCost) {
      retry_at_ = now;
      break;
    }
    IntrusiveList<Seat>& line = lines.choose();
    Seat& seat = line.front();
    const std::optional<std::uint64_t> cost = take_turn(now, lane, traffic, seat);
    if (!cost) break;
    spent += *cost;
    lines.charge(*cost);
    line.pop_front();
    review(seat);
  }
  return spent;
}

/// Returns the cost of what was sent, or nothing if the way was closed from the start.
std::optional<std::uint64_t> Scheduler::take_turn(Instant now, Lane& lane, Traffic traffic,
                                                  Seat& seat) {
  QueuePair& qp = seat.qp;
  const bool is_sender = traffic == kRequests || traffic == kDatagrams;
  std::optional<std::uint64_t> spent;
  while (true) {
    const Passage way = passage(now, lane, traffic);
    if (way == Passage::closed) return spent;
    const Emitted offer = is_sender ? qp.sender()->poll_transmit(now, lane.window, packet_)
                                    : qp.receiver()->poll_transmit(lane.window, packet_);
    if (offer == Emitted::nothing) return spent.value_or(0);

    if ((packet_.av->static_rate | seat.rate_limit) != 0) [[unlikely]]
      pace(now, seat, is_sender);
    send(now, lane, seat, way, is_sender);
    spent = spent.value_or(0) + Volume{packet_.payload.size(), 1}.cost();
    if ((is_sender ? seat.sender : seat.receiver).is_paused) return spent;

    // Each datagram may be for another route, and there is only ever one acknowledgement.
    const bool has_more =
        traffic == kRequests ? qp.sender()->has_work() : traffic == kAnswers && qp.can_receive();
    if (!has_more || (offer == Emitted::last_of_burst && *spent >= kTurnCost)) return spent;
  }
}

void Scheduler::send(Instant now, Lane& lane, Seat& seat, Passage way, bool is_sender) {
  QueuePair& qp = seat.qp;
  if (way == Passage::discard) return qp.count(Counter::dropped_ring_full);
  if (!qp.port.is_up) return qp.count(Counter::dropped_port_down);
  filter_ != nullptr ? filter_->send(now, qp, lane.route, packet_) : lane.route.send(packet_);
  if (is_sender) seat.mark = lane.route.mark();
  qp.count(Counter::packets_sent);
  qp.count(Counter::bytes_sent, packet_.payload.size());
  if (lane.is_wire) qp.count(Counter::wire_packets_sent);
}

/// The static rate holds for all that a queue pair sends, and the rate limit for its requests.
void Scheduler::pace(Instant now, Seat& seat, bool is_sender) {
  const int megabits = find_rate(&Rate::rate, packet_.av->static_rate).megabits;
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

Scheduler::Passage Scheduler::passage(Instant now, Lane& lane, Traffic traffic) {
  if (traffic == kRequests) {
    if (lane.window.is_full()) return Passage::closed;
    if (lane.window.paused_until() > now) {
      retry_at_ = std::min(retry_at_, lane.window.paused_until());
      return Passage::closed;
    }
  }
  if ((filter_ == nullptr || filter_->has_room()) &&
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
