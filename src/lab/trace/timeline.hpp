#pragma once

#include <variant>

#include "lab/trace/connection.hpp"
#include "lab/trace/pending_request.hpp"

namespace verbena::trace {

/// A request that waits this long with no packets has stalled. The usual ACK timeout, 14, is 67 ms.
inline constexpr Duration kStallThreshold = 50ms;

/// The packets of one attempt to send a message, or a single packet. Never empty.
using Message = std::vector<DirectedPacket>;

/// A period in which a request was pending and no packet advanced it.
struct Stall {
  PendingRequest pending;
  Side side;  ///< Who waited.
  Duration length;
  bool is_final = false;  ///< It lasts to the end of the capture.
};

using Event = std::variant<Message, Stall>;

struct Totals {
  struct Sent {
    std::uint64_t messages = 0, bytes = 0;  ///< Each counts once, however often it was sent.
  };
  std::array<Sent, 2> from;
  std::uint64_t packets = 0, lost = 0, retransmitted = 0, naks = 0, stalls = 0, marked = 0,
                cnps = 0;
};

/// What happened on a connection.
struct Timeline {
  std::array<Endpoint, 2> ends;
  std::optional<wire::Service> service;  ///< Empty if there were only CM messages.
  std::vector<Event> events;
  Totals totals;
};

/// Whether each event of a timeline is a message or a packet.
enum class Granularity : std::uint8_t { messages, packets };

Timeline build_timeline(const Connection& connection, Duration end_of_capture,
                        Granularity granularity);

}  // namespace verbena::trace
