#include "fabric/daemon/ucma/message_tap.hpp"

#include "lab/faults/vocabulary.hpp"

namespace verbena::ucma {

using faults::Action;

void MessageTap::Outlet::deliver(Instant /*now*/, const faults::Parcel& parcel) {
  if (!parcel.is_corrupt)
    take({{parcel.envelope, parcel.is_wire}, *wire::Mad::parse(parcel.payload)});
}

void MessageTap::record_in(std::shared_ptr<faults::Recorder> recorder) {
  recorder_ = std::move(recorder);
  tap_ = faults::Tap{recorder_.get()};
}

void MessageTap::pass(Instant now, const cm::Message& message, std::string_view device,
                      faults::Direction direction, Outlet& outlet) {
  std::vector<const faults::Rule*> strikes;
  injector.judge(faults::Occasion::packet, {device, direction, faults::opcode_name(message.mad)},
                 [&](const faults::Rule& rule) {
                   if (rule.action != Action::ecn) strikes.push_back(&rule);
                   if (rule.action != Action::drop && rule.action != Action::corrupt) return;
                   ++messages_lost;
                   last_loss = rule.text;
                 });
  const Bytes bytes = message.mad.bytes();
  tap_.pass(now,
            {.header = wire::management_header({}),
             .envelope = message.way.envelope,
             .payload = {bytes.begin(), bytes.end()},
             .is_inbound = direction == faults::Direction::in,
             .is_wire = message.way.is_wire},
            strikes, outlet);
}

}  // namespace verbena::ucma
