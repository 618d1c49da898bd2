#pragma once

#include <variant>

#include "lab/trace/connection.hpp"
#include "lab/trace/wait.hpp"

namespace verbena::trace {

/// A silence this long is a stall if a request is waiting. The usual ACK timeout, 14, is 67 ms.
inline constexpr Duration kStall = 50ms;

/// The packets of one attempt to send a message, or a packet that stands alone. Never none.
using Message = std::vector<Crossing>;

/// A time in which a request waited, and nothing happened.
struct Silence {
  Wait wait;
  Side side;  ///< Who waited.
  Duration length;
  bool is_final = false;  ///< It lasts to the end of the capture.
};

using Event = std::variant<Message, Silence>;

struct Totals {
  struct Sent {
    std::uint64_t messages = 0, bytes = 0;  ///< Each counts once, however often it was sent.
  };
  std::array<Sent, 2> from;
  std::uint64_t packets = 0, lost = 0, retransmitted = 0, naks = 0, stalls = 0, marked = 0,
                cnps = 0;
};

/// What happened on a connection.
struct Story {
  std::array<Endpoint, 2> ends;
  std::optional<wire::Service> service;  ///< Empty if only the CM spoke.
  std::vector<Event> events;
  Totals totals;
};

/// What an event of a story stands for.
enum class Grain : std::uint8_t { messages, packets };

Story tell(const Connection& connection, Duration end_of_capture, Grain grain);

}  // namespace verbena::trace
