#include "fabric/daemon/ucma/message_tap.hpp"

#include "lab/faults/vocabulary.hpp"

namespace verbena::ucma {

using faults::Action;

void MessageTap::PacketSink::deliver(Instant /*now*/, const faults::StoredPacket& stored) {
  if (!stored.is_corrupt) take({{stored.av, stored.is_wire}, *wire::Mad::parse(stored.payload)});
}

void MessageTap::record_in(std::shared_ptr<faults::Recorder> recorder) {
  recorder_ = std::move(recorder);
  tap_ = faults::Tap{recorder_.get()};
}

void MessageTap::pass(Instant now, const cm::Message& message, std::string_view device,
                      faults::Direction direction, PacketSink& sink) {
  std::vector<const faults::Rule*> fired;
  injector.evaluate(faults::Trigger::packet, {device, direction, faults::opcode_name(message.mad)},
                    [&](const faults::Rule& rule) {
                      if (rule.action != Action::ecn) fired.push_back(&rule);
                      if (rule.action != Action::drop && rule.action != Action::corrupt) return;
                      ++messages_lost;
                      last_loss = rule.text;
                    });
  const Bytes bytes = message.mad.bytes();
  tap_.pass(now,
            {.header = wire::management_header({}),
             .av = message.route.av,
             .payload = {bytes.begin(), bytes.end()},
             .is_inbound = direction == faults::Direction::in,
             .is_wire = message.route.is_wire},
            fired, sink);
}

}  // namespace verbena::ucma
