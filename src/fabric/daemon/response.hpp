#pragma once

#include <vector>

#include "fabric/control/protocol.hpp"

namespace verbena {

/// A reply with its descriptors and attachment. The daemon keeps ownership of the descriptors.
struct Response {
  control::Reply reply;
  std::vector<int> descriptors;
  std::vector<std::uint8_t> attachment;
};

}  // namespace verbena
