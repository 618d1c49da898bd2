#pragma once

#include <optional>

#include "base/result.hpp"

/// `verbena trace`. Packets are read (capture), sorted by whose they are (connection), followed
/// through time (story), put into words (caption, summary) and drawn (terminal, page).
namespace verbena::trace {

struct Options {
  std::string capture;
  std::optional<std::string> page;  ///< Where to write HTML. An empty path is standard output.
  std::optional<std::string> qpn;   ///< As the user typed it.
  bool each_packet = false;
};

Result<> draw(const Options& options);

}  // namespace verbena::trace
