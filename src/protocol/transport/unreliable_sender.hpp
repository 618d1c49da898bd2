#pragma once

#include "protocol/transport/roles.hpp"

namespace verbena {

/// The sending half of a UC or UD queue pair. A request is complete when its last packet is made.
class UnreliableSender final : public Sender {
 public:
  explicit UnreliableSender(QpContext& qp) : qp_{qp} {}

  bool has_work() const override;
  Destination destination() const override;
  Emitted poll_transmit(const Clock& clock, SendWindow& window, wire::OutPacket& out) override;
  bool is_drained() const override { return sent_ == 0; }

 private:
  void address_datagram(const SendWqe::Datagram& datagram, wire::OutPacket& out) const;

  QpContext& qp_;
  std::uint32_t sent_ = 0;  ///< Of the oldest request.
};

}  // namespace verbena
