#include "adapter/device/fault_layer.hpp"

#include "lab/faults/vocabulary.hpp"

namespace verbena {

using faults::Action;
using faults::Direction;

void FaultLayer::evaluate(QpContext& qp, const wire::Header& header, const AddressVector& av,
                          Direction direction) {
  const bool takes_receive = header.traits().takes_receive() && qp.type != IBV_QPT_UD;
  const faults::Subject subject{qp.port.name, direction,  faults::opcode_name(header),
                                qp.number,    qp.ordinal, takes_receive};
  injector_.evaluate(faults::Trigger::packet, subject, [&](const faults::Rule& rule) {
    if (rule.action == Action::ecn && (av.traffic_class & kEcnBits) == 0) return;  // As a router.
    fired_.push_back(&rule);
    qp.count(faults::counter_for(rule.action));
    if (rule.action == Action::drop || rule.action == Action::corrupt ||
        rule.action >= Action::delay)
      qp.last_fault = rule.text;
  });
}

void FaultLayer::send(Instant now, QpContext& qp, Route& route, const wire::OutPacket& packet) {
  fired_.clear();
  evaluate(qp, packet.header, *packet.av, Direction::out);
  if (fired_.empty() && tap_.is_transparent()) return route.send(packet);

  faults::StoredPacket stored{packet.header, *packet.av,
                              std::vector<std::uint8_t>(packet.payload.size()), packet.mtu};
  packet.payload.copy_to(stored.payload);
  tap_.pass(now, std::move(stored), fired_, outlets_.try_emplace(&route, route).first->second);
}

void FaultLayer::RouteOutlet::deliver(Instant /*now*/, const faults::StoredPacket& stored) {
  wire::OutPacket packet{stored.header, &stored.av, stored.mtu, stored.is_corrupt};
  packet.payload.append(stored.payload);
  route_.send(packet);
  route_.flush();
}

void FaultLayer::receive(Instant now, const wire::Packet& packet) {
  if (packet.gso_size == 0) return receive_one(now, packet);
  for (std::uint32_t nth = 0; nth < wire::packet_count(packet.size(), packet.gso_size); ++nth)
    receive_one(now, wire::gso_segment(packet, nth));
}

void FaultLayer::receive_one(Instant now, const wire::Packet& packet) {
  const auto group = scheduler_.groups.find(packet.av->destination);
  QueuePair* const qp = group != scheduler_.groups.end()
                            ? group->second.front()
                            : scheduler_.queue_pair(packet.header.destination);
  fired_.clear();
  if (qp != nullptr) evaluate(*qp, packet.header, *packet.av, Direction::in);
  if (fired_.empty() && tap_.is_transparent()) return arrivals_.on_packet(packet);

  for (const faults::Rule* rule : fired_) {
    if (rule->action == Action::error) qp->injected.receive_status = rule->status;
    if (rule->action == Action::rnr)
      qp->injected.finds_no_receive = true, qp->peer_query->publish_state(*qp);
  }
  tap_.pass(now,
            {.header = packet.header,
             .av = *packet.av,
             .payload = {packet.payload.begin(), packet.payload.end()},
             .is_inbound = true},
            fired_, entrance_);
  if (qp != nullptr) qp->injected = {};
}

void FaultLayer::Entrance::deliver(Instant /*now*/, const faults::StoredPacket& stored) {
  if (stored.is_corrupt)
    return arrivals_.on_drop(stored.av.destination, Counter::dropped_bad_icrc, {});
  arrivals_.on_packet({stored.header, stored.payload, &stored.av});
}

}  // namespace verbena
