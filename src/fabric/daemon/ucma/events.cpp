#include "fabric/daemon/ucma/events.hpp"

#include "fabric/daemon/ucma/structures.hpp"

namespace verbena::ucma {
namespace {

using cm::Transport;

std::string explain_rejection(const Identifier& id, int reason) {
  const std::string peer = to_string(id.destination);
  switch (reason) {
    case wire::rej::kInvalidServiceId:
      return text("nobody listens on {}; start the server first, with the same --fabric and --wire",
                  peer);
    case wire::rej::kInvalidMtu:
      return text("{} has a smaller MTU; give both interfaces the same", peer);
    case wire::rej::kTimeout:
      return text("{} gave up before the connection was made", peer);
    case wire::rej::kConsumerReject:
      return text("the program at {} rejected it or ended, or its backlog is full", peer);
    default:
      return text("the connection manager at {} refused it", peer);
  }
}

std::string explain_silence(const Identifier& id) {
  if (!id.device.port->is_up) return text("the port of {} is down", id.device.port->name);
  if (const std::string& rule = id.session.tap->last_loss; !rule.empty())
    return text("messages are being lost to the fault rule \"{}\"", rule);
  return "check that its program runs, with --netdev or --wire, and that no firewall drops UDP "
         "port 4791";
}

/// Puts the peer's terms in the member of the event's union that the id's transport reads.
void add_terms(PendingEvent& event, const Identifier& id, const cm::ConnectionParams& params,
               std::uint8_t retry_count = 0) {
  if (id.transport == Transport::ud) {
    event.response.param.ud = show_datagram_terms(params, *id.device.port, id.device.path);
  } else {
    event.response.param.conn = show_terms(params, retry_count);
  }
}

PendingEvent rejection_event(Identifier& id, const wire::Mad& mad) {
  const bool is_sidr = id.transport == Transport::ud;
  const int status = mad.get<int>(is_sidr ? wire::sidr_rep::kStatus : wire::rej::kReason);
  const int sidr_reason = status == wire::sidr_rep::kUnsupported ? wire::rej::kInvalidServiceId
                                                                 : wire::rej::kConsumerReject;
  const int reason = is_sidr ? sidr_reason : status;
  PendingEvent event =
      event_for(id, is_sidr ? EventType::unreachable : EventType::rejected, status,
                text("RDMA_CM_EVENT_{}, status {}: {}", is_sidr ? "UNREACHABLE" : "REJECTED",
                     status, explain_rejection(id, reason)));
  const Bytes data = mad.get(is_sidr ? wire::sidr_rep::kPrivateData : wire::rej::kPrivateData);
  const cm::ConnectionParams params{.private_data = {data.begin(), data.end()}};
  add_terms(event, id, params);
  return event;
}

/// What one end can answer is what the other may ask.
void adopt_depths(Identifier& id) {
  id.ours.responder_resources = id.theirs->initiator_depth;
  id.ours.initiator_depth = id.theirs->responder_resources;
}

PendingEvent reply_event(Identifier& id, const wire::Mad& mad) {
  id.theirs = cm::read_reply(id.transport, mad);
  PendingEvent event = event_for(
      id, id.transport == Transport::ud ? EventType::established : EventType::connect_response);
  if (id.transport != Transport::ud) adopt_depths(id);
  add_terms(event, id, *id.theirs);
  return event;
}

}  // namespace

PendingEvent event_for(Identifier& id, EventType type, int status, std::string explanation) {
  return {.response = {.uid = id.uid,
                       .id = id.handle,
                       .event = static_cast<std::uint32_t>(type),
                       .status = static_cast<std::uint32_t>(status)},
          .owner = &id,
          .explanation = std::move(explanation)};
}

void announce(Identifier& listener, Identifier& newcomer) {
  newcomer.state = Identifier::State::connecting;
  newcomer.is_passive = true;
  adopt_depths(newcomer);
  PendingEvent event = event_for(listener, EventType::connect_request);
  event.response.id = newcomer.handle;
  event.newcomer = &newcomer;
  add_terms(event, newcomer, *newcomer.theirs, newcomer.request.retry_count);
  --listener.backlog_left;
  listener.channel->push(std::move(event));
}

PendingEvent translate(Identifier& id, const cm::Event& event) {
  switch (event.kind) {
    case cm::Event::Kind::rep_received:
      return reply_event(id, event.cause->mad);
    case cm::Event::Kind::rejected:
      return rejection_event(id, event.cause->mad);
    case cm::Event::Kind::established:
      return event_for(id, EventType::established);
    case cm::Event::Kind::disconnected:
      return event_for(id, EventType::disconnected, event.cause ? 0 : -ETIMEDOUT);
    case cm::Event::Kind::time_wait_exit:
      return event_for(id, EventType::time_wait_exit);
    default:
      return event_for(id, EventType::unreachable, -ETIMEDOUT,
                       text("RDMA_CM_EVENT_UNREACHABLE: {} does not answer; {}",
                            to_string(id.destination), explain_silence(id)));
  }
}

}  // namespace verbena::ucma
