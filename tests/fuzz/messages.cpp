#include "fuzz/messages.hpp"

#include "protocol/cm/agent.hpp"

namespace verbena::fuzz {
namespace {

using wire::Mad;

constexpr Gid kLoopback = Gid::from_ipv4(0x7F00'0001);

Mad make_cm_request(Input& input) {
  using enum cm::Transport;
  const cm::Transport transport = input.one_of({rc, ud, uc, xrc});
  return cm::make_request(
      {.port_space = static_cast<std::uint16_t>(transport == ud ? 0x111 : 0x106),
       .source = {kLoopback, 1},
       .destination = {kLoopback, kServicePort},
       .transport = transport,
       .mtu = 3});
}

void act_as_owner(cm::Connection& connection, Instant now, Input& input) {
  switch (input.below(5)) {
    case 0:
      return void(connection.accept(now, Mad{input.one_of({Mad::Kind::rep, Mad::Kind::sidr_rep})}));
    case 1:
      return void(connection.send_rtu());
    case 2:
      return void(connection.reject(now, input.take<std::uint8_t>(), {}));
    case 3:
      return void(connection.notify());
    default:
      connection.disconnect(now);
  }
}

}  // namespace

cm::Message make_cm_message(Input& input, std::uint32_t first_id) {
  const auto kind = static_cast<Mad::Kind>(static_cast<unsigned>(Mad::Kind::req) + input.below(9));
  Mad mad = kind == Mad::Kind::req ? make_cm_request(input) : Mad{kind};
  mad.set(wire::kLocalCommId, input.below(4));
  mad.set(wire::kRemoteCommId, input.flag() ? first_id + input.below(4) : 0);
  std::vector<std::uint8_t> bytes{mad.bytes().begin(), mad.bytes().end()};
  input.spoil_or_cut(bytes);
  cm::Route route{{.source = kLoopback, .destination = kLoopback}, input.flag()};
  input.spoil(bytes_of(route.av));
  return {route, Mad::parse(bytes).value_or(mad)};
}

/// Whatever comes, every connection must end once its owner has let it go.
void cm_messages(Input input) {
  cm::Agent agent{0};
  Instant now;
  std::vector<cm::CommId> owned;
  const auto handle_events = [&] {
    agent.outbox.messages.clear();
    for (const auto& [comm_id, kind, cause] : std::exchange(agent.outbox.events, {})) {
      if (kind == cm::Event::Kind::req_received)
        cm::read_request(cause->mad), owned.push_back(comm_id);
      if (kind == cm::Event::Kind::rep_received)
        cm::read_reply(input.one_of({cm::Transport::rc, cm::Transport::ud}), cause->mad);
    }
  };
  for (; !input.empty(); handle_events()) {
    const unsigned step = input.below(6);
    if (step == 0) {
      owned.push_back(agent.connect(now, {{{kLoopback, kLoopback}}, make_cm_request(input)}));
    } else if (step == 1) {
      agent.handle_timeouts(now += input.one_of<Duration>({60ms, 1s, 5s}));
    } else if (step < 4 || owned.empty()) {
      agent.handle_message(now, make_cm_message(input, 1));
    } else if (const auto chosen = owned.begin() + input.below(owned.size()); step == 4) {
      agent.with(*chosen,
                 [&](cm::Connection& connection) { act_as_owner(connection, now, input); });
    } else {
      agent.release(now, *chosen);
      owned.erase(chosen);
    }
  }
  for (const cm::CommId comm_id : owned) agent.release(now, comm_id);
  while (agent.next_deadline() != kNever) agent.handle_timeouts(agent.next_deadline());
  insist(agent.size() == 0);
}

}  // namespace verbena::fuzz
