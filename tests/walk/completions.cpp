// What a party polls, and what the model requires of it.

#include "protocol/verbs/names.hpp"
#include "walk/party.hpp"

namespace verbena::sim {

void Party::poll() {
  if (!end) return;
  for (const ibv_wc& completion : end->poll()) {
    expect(completion.status == IBV_WC_SUCCESS || !promises_.is_calm,
           "request {} ended in {} for no reason", completion.wr_id, name(completion.status));
    (completion.opcode & IBV_WC_RECV) != 0 ? check_receive(completion) : check_send(completion);
  }
}

void Party::check_send(const ibv_wc& completion) {
  for (; !requests_.empty() && requests_[0].id < completion.wr_id; requests_.pop_front()) {
    expect(!requests_[0].is_signaled, "request {} was passed over", requests_[0].id);
    check_success(requests_[0]);
  }
  expect(!requests_.empty() && requests_[0].id == completion.wr_id,
         "request {} completed twice or out of order", completion.wr_id);
  const Request request = std::move(requests_[0]);
  requests_.pop_front();
  if (completion.status == IBV_WC_SUCCESS) {
    expect(request.is_signaled && completion.opcode == kRequestTraits[request.opcode].completes_as,
           "request {} got the wrong completion", request.id);
    return check_success(request);
  }
  expect(!std::exchange(has_failed_, true) || completion.status == IBV_WC_WR_FLUSH_ERR,
         "request {} was not flushed after an error", request.id);
  if (request.local != nullptr) request.local->overwrite();
}

void Party::check_success(const Request& request) {
  const RequestTraits& traits = kRequestTraits[request.opcode];
  expect(!has_failed_ && !request.is_doomed, "request {} should have failed", request.id);
  succeeded.insert(request.opcode);
  if (request.opcode == IBV_WR_BIND_MW) windows_.push_back(request.window);
  if (request.opcode == IBV_WR_LOCAL_INV) request.window->freeze();
  if (traits.is_local) return;

  expect(traits.sends_data || std::ranges::equal(request.local->bytes(), request.result),
         "{} {} brought the wrong bytes", name(request.opcode), request.id);
  const Cell* const target = request.remote;
  if (target != nullptr && promises_.is_acknowledged && target->version() == request.version) {
    expect(std::ranges::equal(target->bytes(), target->latest()),
           "{} {} completed, but its target is wrong", name(request.opcode), request.id);
  }
  request.local->overwrite();
}

bool Party::is_message(const Message& message, const ibv_wc& completion, Bytes landed) const {
  const bool is_write = message.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  const unsigned flags = message.opcode == IBV_WR_SEND            ? 0
                         : message.opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV
                                                                  : IBV_WC_WITH_IMM;
  const std::size_t size = message.contents.size();
  return completion.opcode == (is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV) &&
         completion.byte_len == prefix_size() + size &&
         (completion.wc_flags & ~unsigned{IBV_WC_GRH}) == flags &&
         (flags == 0 || completion.imm_data == message.trailer) &&
         (is_write || (landed.size() >= completion.byte_len &&
                       std::ranges::equal(landed.subspan(prefix_size(), size), message.contents)));
}

void Party::check_receive(const ibv_wc& completion) {
  expect(!receives_.empty() && receives_[0].id == completion.wr_id,
         "receive {} completed twice or out of order", completion.wr_id);
  Cell& landing = *receives_[0].landing;
  receives_.pop_front();
  landing.freeze();
  if (completion.status != IBV_WC_SUCCESS) return;

  const auto message = std::ranges::find_if(
      awaited_, [&](const Message& each) { return is_message(each, completion, landing.bytes()); });
  const bool is_in_order = promises_.is_ordered && (promises_.is_calm || end->qp.is_reliable());
  expect(message != awaited_.end() && (!is_in_order || message == awaited_.begin()),
         "receive {} has a message that was not due", completion.wr_id);
  if (message->window != nullptr) message->window->freeze();
  if (is_in_order) awaited_.pop_front();
}

// Changes

void Party::resume() {
  if (!end || (end->qp.state() != IBV_QPS_SQD && end->qp.state() != IBV_QPS_SQE)) return;
  host_.notifier.publish(network_.now());
  poll();
  has_failed_ = false;
  require(end->move_to(IBV_QPS_RTS));
}

void Party::forget_work() {
  host_.notifier.publish(network_.now());
  poll();
  for (const Request& request : std::exchange(requests_, {})) {
    if (request.local != nullptr) request.local->overwrite();
  }
  // An SRQ keeps all but the request that is being filled.
  const std::size_t kept = end->srq.posted();
  for (; receives_.size() > kept; receives_.pop_front()) receives_[0].landing->freeze();
  if (end->qp.is_reliable()) awaited_.clear();
  has_failed_ = false;
  last_target_ = nullptr;
  windows_.clear();
}

void Party::destroy() {
  forget_work();
  end.reset();
  for (Cell& cell : cells_) cell.freeze();
}

// The end

void Party::check_delivery() const {
  for (const Cell& cell : cells_) cell.check();
  if (!promises_.is_calm || !promises_.is_ordered) return;
  expect(awaited_.empty(), "a message never came");
  const Cell* const target = last_target_;
  expect(target == nullptr || std::ranges::equal(target->bytes(), target->latest()),
         "a write never landed");
}

void Party::check_ending() {
  if (!end) return;
  promises_.is_calm = false;
  require(end->move_to(IBV_QPS_ERR));
  host_.notifier.publish(network_.now());
  poll();
  for (const Request& request : requests_) {
    expect(!request.is_signaled, "request {} never completed", request.id);
    check_success(request);
  }
  expect(receives_.size() == end->srq.posted(), "a receive was not flushed");
}

}  // namespace verbena::sim
