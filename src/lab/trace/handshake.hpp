#pragma once

#include <map>

#include "lab/trace/connection.hpp"
#include "lab/trace/wait.hpp"

namespace verbena::trace {

/// Follows the CM's messages on one connection, as a Ledger follows requests.
class Handshake {
 public:
  Turn enter(const Packet& packet, Side from);

  /// A packet for the QP itself. It stands for an RTU that was lost.
  void enter_traffic(const Packet& packet, Side from);

  const std::optional<Wait>& wait() const { return wait_; }
  Side waiting_side() const { return waiting_side_; }

 private:
  std::map<std::pair<Side, wire::Mad::Kind>, unsigned> attempts_;
  std::optional<Wait> wait_;
  Side waiting_side_ = kLeft;
};

}  // namespace verbena::trace
