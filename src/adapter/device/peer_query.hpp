#pragma once

#include "adapter/device/scheduler.hpp"
#include "fabric/control/client.hpp"

namespace verbena {

/// Keeps this process's control page, and reads its peers'. The engine's lock guards it.
class Reporter final : public PeerQuery {
 public:
  Reporter(os::Mapped<control::ControlPage> control_page, Slot slot, control::Client& daemon,
           Scheduler& scheduler);

  /// Its control requests may be looked at without the lock.
  control::ControlPage& control_page() const { return *control_page_; }
  void answer_queries();
  void take_snapshot(std::span<const Port> ports, const faults::Rules& rules);

  void request_peer_state(const QpContext& qp) override;
  PeerState read_peer_state(const QpContext& qp) override;
  void publish_state(const QpContext& qp) override { answer(qp.number); }

 private:
  void answer(Qpn qpn);

  os::Mapped<control::ControlPage> control_page_;
  Slot slot_;
  control::Client& daemon_;
  Scheduler& scheduler_;
};

}  // namespace verbena
