#include "lab/trace/timeline.hpp"

#include "lab/trace/cm_tracker.hpp"
#include "lab/trace/psn_tracker.hpp"

namespace verbena::trace {
namespace {

/// A message that more packets may join.
struct OpenMessage {
  std::size_t event;
  const Packet* first;
  const Packet* furthest;

  bool accepts(const DirectedPacket& directed) const {
    const Packet& packet = *directed.packet;
    if (packet.traits().operation != first->traits().operation) return false;
    if (packet.header.psn.ahead_of(furthest->header.psn) > 0)
      return !packet.traits().first() && !furthest->traits().last();
    return (directed.ordering == Ordering::out_of_order ||
            directed.ordering == Ordering::duplicate) &&
           packet.header.psn.ahead_of(first->header.psn) >= 0;
  }
};

class TimelineBuilder {
 public:
  TimelineBuilder(const Connection& connection, Granularity granularity)
      : timeline_{.ends = connection.ends}, granularity_{granularity} {}

  void on_packet(DirectedPacket directed) {
    const Packet& packet = *directed.packet;
    if (packet.mad) {
      check_stall(cm_tracker_.pending(), cm_tracker_.waiting_side(), packet.time);
      directed.ordering = cm_tracker_.on_mad(packet, directed.from);
    } else if (packet.kind == Packet::Kind::transport) {
      directed.ordering = on_transport_packet(packet, directed.from);
    }
    count(directed);
    add(directed);
  }

  Timeline finish(Duration end) && {
    const auto add_unanswered = [&](const std::optional<PendingRequest>& pending, Side side) {
      if (pending)
        timeline_.events.emplace_back(Stall{*pending, side, end - pending->idle_since, true});
    };
    for (const Side side : {kLeft, kRight})
      add_unanswered(psn_trackers_[side].oldest_pending(), side);
    add_unanswered(cm_tracker_.pending(), cm_tracker_.waiting_side());
    return std::move(timeline_);
  }

 private:
  Ordering on_transport_packet(const Packet& packet, Side from) {
    if (!timeline_.service) timeline_.service = packet.traits().service;
    if (!packet.traits().last() && std::has_single_bit(packet.size)) mtu_ = packet.size;
    cm_tracker_.on_transport_packet(packet, from);

    const Side requester = packet.is_request() ? from : opposite(from);
    PsnTracker& tracker = psn_trackers_[requester];
    check_stall(tracker.oldest_pending(), requester, packet.time);
    // Receivers do not check the PSNs of datagrams, so those are not tracked.
    PsnTracker::Classification classification;
    if (packet.is_response()) classification = tracker.on_response(packet);
    if (packet.is_request() && !packet.is_datagram())
      classification = tracker.on_request(packet, mtu_);

    if (classification.is_new) {
      Totals::Sent& sent = timeline_.totals.from[from];
      sent.bytes += packet.size;
      if (packet.is_request() && packet.traits().first()) ++sent.messages;
    }
    return classification.ordering;
  }

  void check_stall(const std::optional<PendingRequest>& pending, Side side, Duration now) {
    if (!pending || now - pending->idle_since < kStallThreshold) return;
    timeline_.events.emplace_back(Stall{*pending, side, now - pending->idle_since});
    ++timeline_.totals.stalls;
    open_ = {};  // What comes after the stall is drawn after it.
  }

  void count(const DirectedPacket& directed) {
    const Packet& packet = *directed.packet;
    Totals& totals = timeline_.totals;
    ++totals.packets;
    if (packet.is_lost()) ++totals.lost;
    if (directed.ordering == Ordering::retransmitted) ++totals.retransmitted;
    if (packet.is_nak()) ++totals.naks;
    if (packet.is_ecn_marked) ++totals.marked;
    if (packet.kind == Packet::Kind::congestion) ++totals.cnps;
  }

  void add(const DirectedPacket& directed) {
    const Packet& packet = *directed.packet;
    if (granularity_ == Granularity::messages && packet.kind == Packet::Kind::transport &&
        packet.traits().has_payload) {
      std::optional<OpenMessage>& open = open_[directed.from][packet.is_response() ? 1 : 0];
      if (open && open->accepts(directed)) {
        if (packet.header.psn.ahead_of(open->furthest->header.psn) > 0) open->furthest = &packet;
        std::get<Message>(timeline_.events[open->event]).push_back(directed);
        return;
      }
      open = OpenMessage{timeline_.events.size(), &packet, &packet};
    }
    timeline_.events.emplace_back(Message{directed});
  }

  Timeline timeline_;
  Granularity granularity_;
  CmTracker cm_tracker_;
  std::array<PsnTracker, 2> psn_trackers_;
  std::uint32_t mtu_ = 0;  ///< As seen: only the last packet of a message may be short.
  /// Each end interleaves two streams: its requests, and its responses to reads.
  std::array<std::array<std::optional<OpenMessage>, 2>, 2> open_;
};

}  // namespace

Timeline build_timeline(const Connection& connection, Duration end_of_capture,
                        Granularity granularity) {
  TimelineBuilder builder{connection, granularity};
  for (const DirectedPacket& directed : connection.packets) builder.on_packet(directed);
  return std::move(builder).finish(end_of_capture);
}

}  // namespace verbena::trace
