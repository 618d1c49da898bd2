#pragma once

#include "adapter/device/dispatcher.hpp"
#include "fabric/control/client.hpp"

namespace verbena {

/// Keeps this process's board, and reads its peers'. The engine's lock guards it.
class Reporter final : public Witness {
 public:
  Reporter(os::Mapped<control::Board> board, Slot slot, control::Client& daemon,
           Dispatcher& dispatcher);

  /// Its errands may be looked at without the lock.
  control::Board& board() const { return *board_; }
  void answer_inquiries();
  void take_census(std::span<const Port> ports, const faults::Rules& rules);

  void ask_about_peer(const QpContext& qp) override;
  Testimony hear_about_peer(const QpContext& qp) override;
  void tell_about(const QpContext& qp) override { answer(qp.number); }

 private:
  void answer(Qpn qpn);

  os::Mapped<control::Board> board_;
  Slot slot_;
  control::Client& daemon_;
  Dispatcher& dispatcher_;
};

}  // namespace verbena
