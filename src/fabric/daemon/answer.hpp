#pragma once

#include <vector>

#include "fabric/control/protocol.hpp"

namespace verbena {

/// A reply, and what goes with it. The descriptors stay the daemon's.
struct Answer {
  control::Reply reply;
  std::vector<int> descriptors;
  std::vector<std::uint8_t> attachment;
};

}  // namespace verbena
