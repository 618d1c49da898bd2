#include "simulator/pipe.hpp"

namespace verbena::sim {

Pipe::End::End(Endpoint& of, wire::mpa::Negotiated negotiated, bool is_initiator)
    : stream{of.qp, (negotiated.is_initiator = is_initiator, negotiated), 1460, "the peer"} {
  of.host.port.kind = LinkKind::iwarp;
  of.host.port.model = Model{}.over_iwarp();
}

Pipe::Pipe(Endpoint& initiator, Endpoint& responder, const wire::mpa::Negotiated& negotiated)
    : near{initiator, negotiated, true}, far{responder, negotiated, false} {
  near.stream.start_sending();
  initiator.aim_at(responder);
  responder.aim_at(initiator);
}

bool Pipe::carry(std::size_t most) {
  const std::size_t forth = carry(near, far, most);
  return forth + carry(far, near, most) > 0;
}

std::size_t Pipe::carry(End& from, End& to, std::size_t most) {
  if (from.written.empty()) {
    const Bytes frames = room_.slice(0, from.stream.produce(room_.slice(0, room_.size())));
    from.written.assign(frames.begin(), frames.end());
    from.all_written.insert(from.all_written.end(), frames.begin(), frames.end());
    if (tamper && !frames.empty()) std::exchange(tamper, {})(from.written);
  }
  const std::size_t size = std::min(from.written.size(), most);
  const auto end = from.written.begin() + static_cast<std::ptrdiff_t>(size);
  to.received.insert(to.received.end(), from.written.begin(), end);
  from.written.erase(from.written.begin(), end);
  from.stream.on_written(size);
  const auto used = static_cast<std::ptrdiff_t>(to.stream.receive(to.received));
  to.received.erase(to.received.begin(), to.received.begin() + used);
  return size;
}

}  // namespace verbena::sim
