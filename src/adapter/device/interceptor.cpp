#include "adapter/device/interceptor.hpp"

#include "lab/faults/vocabulary.hpp"

namespace verbena {

using faults::Action;
using faults::Direction;

void Interceptor::judge(QpContext& qp, const wire::Header& header, const Envelope& envelope,
                        Direction direction) {
  const bool takes_receive = header.traits().takes_receive() && qp.type != IBV_QPT_UD;
  const faults::Subject subject{qp.port.name, direction,  faults::opcode_name(header),
                                qp.number,    qp.ordinal, takes_receive};
  injector_.judge(faults::Occasion::packet, subject, [&](const faults::Rule& rule) {
    if (rule.action == Action::ecn && (envelope.traffic_class & kEcnBits) == 0)
      return;  // As a router.
    strikes_.push_back(&rule);
    qp.count(faults::counter_for(rule.action));
    if (rule.action == Action::drop || rule.action == Action::corrupt ||
        rule.action >= Action::delay)
      qp.last_fault = rule.text;
  });
}

void Interceptor::send(Instant now, QpContext& qp, Route& route, const wire::OutPacket& packet) {
  strikes_.clear();
  judge(qp, packet.header, *packet.envelope, Direction::out);
  if (strikes_.empty() && tap_.is_transparent()) return route.send(packet);

  faults::Parcel parcel{packet.header, *packet.envelope,
                        std::vector<std::uint8_t>(packet.payload.size()), packet.mtu};
  packet.payload.copy_to(parcel.payload);
  tap_.pass(now, std::move(parcel), strikes_, outlets_.try_emplace(&route, route).first->second);
}

void Interceptor::RouteOutlet::deliver(Instant /*now*/, const faults::Parcel& parcel) {
  wire::OutPacket packet{parcel.header, &parcel.envelope, parcel.mtu, parcel.is_corrupt};
  packet.payload.append(parcel.payload);
  route_.send(packet);
  route_.flush();
}

void Interceptor::receive(Instant now, const wire::Packet& packet) {
  if (packet.train_mtu == 0) return receive_one(now, packet);
  for (std::uint32_t nth = 0; nth < wire::packet_count(packet.size(), packet.train_mtu); ++nth)
    receive_one(now, wire::part_of_train(packet, nth));
}

void Interceptor::receive_one(Instant now, const wire::Packet& packet) {
  const auto group = dispatcher_.groups.find(packet.envelope->destination);
  QueuePair* const qp = group != dispatcher_.groups.end()
                            ? group->second.front()
                            : dispatcher_.queue_pair(packet.header.destination);
  strikes_.clear();
  if (qp != nullptr) judge(*qp, packet.header, *packet.envelope, Direction::in);
  if (strikes_.empty() && tap_.is_transparent()) return arrivals_.on_packet(packet);

  for (const faults::Rule* rule : strikes_) {
    if (rule->action == Action::error) qp->sabotage.receive_status = rule->status;
    if (rule->action == Action::rnr)
      qp->sabotage.finds_no_receive = true, qp->witness->tell_about(*qp);
  }
  tap_.pass(now,
            {.header = packet.header,
             .envelope = *packet.envelope,
             .payload = {packet.payload.begin(), packet.payload.end()},
             .is_inbound = true},
            strikes_, entrance_);
  if (qp != nullptr) qp->sabotage = {};
}

void Interceptor::Entrance::deliver(Instant /*now*/, const faults::Parcel& parcel) {
  if (parcel.is_corrupt)
    return arrivals_.on_drop(parcel.envelope.destination, Counter::dropped_bad_icrc, {});
  arrivals_.on_packet({parcel.header, parcel.payload, &parcel.envelope});
}

}  // namespace verbena
