#pragma once

#include "lab/trace/packet.hpp"

namespace verbena::trace {

/// A request that has yet to get its answer.
struct Wait {
  const Packet* request = nullptr;
  unsigned attempts = 1;
  const Packet* nak = nullptr;  ///< What its last attempt got instead, if anything.
  Duration quiet_since{};       ///< The time of the last packet that could have moved it on.

  bool is_for_receiver() const { return nak != nullptr && nak->is_rnr_nak(); }
};

}  // namespace verbena::trace
