#include "lab/trace/story.hpp"

#include "lab/trace/handshake.hpp"
#include "lab/trace/ledger.hpp"

namespace verbena::trace {
namespace {

/// A message that more packets may join.
struct OpenMessage {
  std::size_t event;
  const Packet* first;
  const Packet* furthest;

  bool takes(const Crossing& crossing) const {
    const Packet& packet = *crossing.packet;
    if (packet.traits().operation != first->traits().operation) return false;
    if (packet.header.psn.ahead_of(furthest->header.psn) > 0)
      return !packet.traits().first() && !furthest->traits().last();
    return (crossing.turn == Turn::late || crossing.turn == Turn::duplicate) &&
           packet.header.psn.ahead_of(first->header.psn) >= 0;
  }
};

class Narrator {
 public:
  Narrator(const Connection& connection, Grain grain)
      : story_{.ends = connection.ends}, grain_{grain} {}

  void follow(Crossing crossing) {
    const Packet& packet = *crossing.packet;
    if (packet.mad) {
      note_stall(handshake_.wait(), handshake_.waiting_side(), packet.time);
      crossing.turn = handshake_.enter(packet, crossing.from);
    } else if (packet.kind == Packet::Kind::transport) {
      crossing.turn = follow_transport(packet, crossing.from);
    }
    count(crossing);
    add(crossing);
  }

  Story finish(Duration end) && {
    const auto note_unanswered = [&](const std::optional<Wait>& wait, Side side) {
      if (wait) story_.events.emplace_back(Silence{*wait, side, end - wait->quiet_since, true});
    };
    for (const Side side : {kLeft, kRight}) note_unanswered(ledgers_[side].oldest_wait(), side);
    note_unanswered(handshake_.wait(), handshake_.waiting_side());
    return std::move(story_);
  }

 private:
  Turn follow_transport(const Packet& packet, Side from) {
    if (!story_.service) story_.service = packet.traits().service;
    if (!packet.traits().last() && std::has_single_bit(packet.size)) mtu_ = packet.size;
    handshake_.enter_traffic(packet, from);

    const Side requester = packet.is_request() ? from : opposite(from);
    Ledger& ledger = ledgers_[requester];
    note_stall(ledger.oldest_wait(), requester, packet.time);
    Ledger::Entry entry;  // Nobody checks the PSNs of datagrams, so they say nothing.
    if (packet.is_response()) entry = ledger.enter_response(packet);
    if (packet.is_request() && !packet.is_datagram()) entry = ledger.enter_request(packet, mtu_);

    if (entry.is_new) {
      Totals::Sent& sent = story_.totals.from[from];
      sent.bytes += packet.size;
      if (packet.is_request() && packet.traits().first()) ++sent.messages;
    }
    return entry.turn;
  }

  void note_stall(const std::optional<Wait>& wait, Side side, Duration now) {
    if (!wait || now - wait->quiet_since < kStall) return;
    story_.events.emplace_back(Silence{*wait, side, now - wait->quiet_since});
    ++story_.totals.stalls;
    open_ = {};  // What comes after the stall is drawn after it.
  }

  void count(const Crossing& crossing) {
    const Packet& packet = *crossing.packet;
    Totals& totals = story_.totals;
    ++totals.packets;
    if (packet.is_lost()) ++totals.lost;
    if (crossing.turn == Turn::retransmitted) ++totals.retransmitted;
    if (packet.is_nak()) ++totals.naks;
    if (packet.is_marked) ++totals.marked;
    if (packet.kind == Packet::Kind::congestion) ++totals.cnps;
  }

  void add(const Crossing& crossing) {
    const Packet& packet = *crossing.packet;
    if (grain_ == Grain::messages && packet.kind == Packet::Kind::transport &&
        packet.traits().has_payload()) {
      std::optional<OpenMessage>& open = open_[crossing.from][packet.is_response() ? 1 : 0];
      if (open && open->takes(crossing)) {
        if (packet.header.psn.ahead_of(open->furthest->header.psn) > 0) open->furthest = &packet;
        std::get<Message>(story_.events[open->event]).push_back(crossing);
        return;
      }
      open = OpenMessage{story_.events.size(), &packet, &packet};
    }
    story_.events.emplace_back(Message{crossing});
  }

  Story story_;
  Grain grain_;
  Handshake handshake_;
  std::array<Ledger, 2> ledgers_;
  std::uint32_t mtu_ = 0;  ///< As seen: only the last packet of a message may be short.
  /// Each end interleaves two streams: its requests, and its responses to reads.
  std::array<std::array<std::optional<OpenMessage>, 2>, 2> open_;
};

}  // namespace

Story tell(const Connection& connection, Duration end_of_capture, Grain grain) {
  Narrator narrator{connection, grain};
  for (const Crossing& crossing : connection.crossings) narrator.follow(crossing);
  return std::move(narrator).finish(end_of_capture);
}

}  // namespace verbena::trace
