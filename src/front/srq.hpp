#pragma once

#include "front/cq.hpp"
#include "front/xrcd.hpp"

namespace verbena::front {

class Srq final : public EventSource, public ibv_srq {
 public:
  static constexpr Kind kKind{"SRQ", limits::kSharedReceiveQueues};

  /// An XRC SRQ has a domain and a CQ; a basic one has neither.
  Srq(Pd& domain, const ibv_srq_init_attr_ex& attributes, Xrcd* xrcd, Cq* cq);

  ReceiveQueue& queue() { return queue_; }
  Result<std::uint32_t> number() const;
  Result<> modify(const ibv_srq_attr& attributes, unsigned mask);
  Result<> retire(bool is_forced) override;
  void after_fork_in_child() override;

 private:
  ReceiveQueue queue_;
  std::pmr::memory_resource* storage_;
  Xrcd* xrcd_;
  Cq* cq_;
  std::uint32_t number_ = 0;
};

}  // namespace verbena::front
