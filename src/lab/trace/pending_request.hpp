#pragma once

#include "lab/trace/packet.hpp"

namespace verbena::trace {

/// A request that has yet to get its answer.
struct PendingRequest {
  const Packet* request = nullptr;
  unsigned attempts = 1;
  const Packet* nak = nullptr;  ///< What its last attempt got instead, if anything.
  Duration idle_since{};        ///< The time of the last packet that could have advanced it.

  bool got_rnr_nak() const { return nak != nullptr && nak->is_rnr_nak(); }
};

}  // namespace verbena::trace
