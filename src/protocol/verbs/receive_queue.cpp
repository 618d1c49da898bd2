#include "protocol/verbs/receive_queue.hpp"

#include <algorithm>

namespace verbena {

std::uint32_t ReceiveQueue::slot(std::uint32_t nth) const {
  const std::uint32_t index = oldest_ + nth;
  return index < depth() ? index : index - depth();
}

Result<> ReceiveQueue::post(const ibv_recv_wr& request) {
  const auto count = static_cast<std::uint32_t>(request.num_sge);
  if (count > max_sge_) {
    return refuse(EINVAL, "num_sge is {}, but the queue takes {}; create it with more",
                  request.num_sge, max_sge_);
  }
  if (count > 0 && request.sg_list == nullptr) return refuse(EINVAL, "sg_list is NULL");
  if (slots_.used() >= depth()) {
    return refuse(ENOMEM,
                  "the receive queue is full: of its {}, {} wait for a message and {} to be "
                  "polled; poll the CQ, or create a deeper queue",
                  counted(depth(), "slot"), posted_, depth() - posted_);
  }
  const std::uint32_t index = slot(posted_++);
  slots_.take();
  ring_.requests[index] = {request.wr_id, count};
  std::copy_n(request.sg_list, count, sges_at(ring_, index).begin());
  return {};
}

void ReceiveQueue::take(Receive& receive, Notifier& notifier) {
  const Ring::Request& request = ring_.requests[oldest_];
  receive.wr_id = request.wr_id;
  receive.sge_count = 0;
  receive.capacity = 0;
  for (const ibv_sge& sge : sges_at(ring_, oldest_).first(request.sge_count)) {
    receive.sges[receive.sge_count++] = sge;
    receive.capacity += sge.length;
  }
  oldest_ = slot(1);
  ++head_;
  if (--posted_ < limit_) {
    limit_ = 0;
    notifier.raise(*limit_target_, IBV_EVENT_SRQ_LIMIT_REACHED);
  }
}

void ReceiveQueue::clear() {
  slots_.give_back(posted_);
  posted_ = 0;
}

Result<> ReceiveQueue::resize(Ring& ring) {
  if (slots_.used() > ring.requests.size()) {
    return refuse(EINVAL, "it holds {}, more than its new size", counted(slots_.used(), "request"));
  }
  for (std::uint32_t nth = 0; nth < posted_; ++nth) {
    ring.requests[nth] = ring_.requests[slot(nth)];
    std::ranges::copy(sges_at(ring_, slot(nth)), sges_at(ring, nth).begin());
  }
  oldest_ = 0;
  std::swap(ring_, ring);
  return {};
}

void ReceiveQueue::set_limit(std::uint32_t limit, EventTarget& target) {
  limit_ = limit;
  limit_target_ = &target;
}

}  // namespace verbena
