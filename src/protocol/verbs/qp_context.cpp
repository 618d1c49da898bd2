#include "protocol/verbs/qp_context.hpp"

#include <utility>

#include "base/c_enum.hpp"
#include "protocol/verbs/names.hpp"

namespace verbena {

QpContext::QpContext(const QpParts& parts)
    : QpParts{parts},
      sends{type, capacity, signal_all, storage},
      own_receives_{domain, capacity.max_recv_wr, capacity.max_recv_sge, storage} {}

std::string QpContext::peer() const {
  return text("QP {:#x} at {}", attributes.dest_qp_num, destination_of(attributes.path));
}

Result<> QpContext::post_send(const ibv_send_wr& request) {
  if (state() < IBV_QPS_RTS)
    return refuse(EINVAL, "it is in {}; move it to RTS first", name(state()));
  const auto opcode = number_in<std::uint32_t>(request.opcode);
  if (!port.model.has(features_of_opcode(opcode))) [[unlikely]]
    return port.model.require(features_of_opcode(opcode), EINVAL);
  if (opcode == IBV_WR_RDMA_READ && std::cmp_greater(request.num_sge, port.model.read_sges)) {
    return refuse(EINVAL, "a read has {} buffers, but max_sge_rd is {}; split it", request.num_sge,
                  port.model.read_sges);
  }
  return sends.post(request);
}

Result<> QpContext::post_receive(const ibv_recv_wr& request) {
  if (srq != nullptr || receive_cq == nullptr) {
    return refuse(EINVAL, "it has no receive queue of its own; use ibv_post_srq_recv");
  }
  if (state() == IBV_QPS_RESET) return refuse(EINVAL, "it is in RESET; move it to INIT first");
  return own_receives_.post(request);
}

void QpContext::push(CompletionQueue& queue, Completion completion, bool solicited) {
  completion.wc.qp_num = number;
  if (queue.push(completion, solicited)) [[likely]]
    return;
  completion.queue->give_back(completion.slots);
  overrun_cq_ = &queue;
}

void QpContext::complete_send() {
  count(Counter::sends_completed);
  if (const auto completion = sends.complete(IBV_WC_SUCCESS)) push(*send_cq, *completion);
}

void QpContext::fail_send(const CompletionError& failure) {
  const SendWqe& wqe = sends[sends.head()];
  const std::string what =
      text("{} of {} (wr_id {:#x}) failed with {}: {}", name(wqe.opcode),
           counted(wqe.length, "byte"), wqe.wr_id, name(failure.status), failure.reason);
  count(Counter::completion_errors);
  push(*send_cq, *sends.complete(failure.status));
  enter(is_reliable() ? IBV_QPS_ERR : IBV_QPS_SQE, what);
}

void QpContext::note_drained() {
  if (std::exchange(attributes.sq_draining, 0) != 0 && attributes.en_sqd_async_notify != 0) {
    raise(IBV_EVENT_SQ_DRAINED);
  }
}

ReceiveTarget QpContext::receive_target(std::uint32_t srq_number) {
  if (xrc_srqs == nullptr) return {srq != nullptr ? srq : &own_receives_, receive_cq};
  const auto found = xrc_srqs->find(srq_number);
  return found == xrc_srqs->end() ? ReceiveTarget{} : found->second;
}

const Receive* QpContext::claim_receive(std::uint32_t srq_number) {
  if (holds_receive_) return &held_receive_;
  ReceiveQueue* const queue = receive_target(srq_number).queue;
  if (queue == nullptr || queue->posted() == 0) return nullptr;
  queue->take(held_receive_, notifier);
  holds_receive_ = true;
  held_from_srq_ = srq_number;
  return &held_receive_;
}

void QpContext::complete_receive(ibv_wc wc, bool solicited) {
  holds_receive_ = false;
  const auto [queue, completions] = receive_target(held_from_srq_);
  if (queue == nullptr) return;  // An XRC SRQ was destroyed in the middle of its message.
  if (wc.status == IBV_WC_SUCCESS) count(Counter::receives_completed);
  wc.wr_id = held_receive_.wr_id;
  push(*completions, {.wc = wc, .queue = &queue->slot_counter(), .slots = 1}, solicited);
}

void QpContext::fail_receive(const CompletionError& failure) {
  count(Counter::completion_errors);
  complete_receive({.status = failure.status, .opcode = IBV_WC_RECV}, false);
  enter(IBV_QPS_ERR, text("a receive (wr_id {:#x}) failed with {}: {}", held_receive_.wr_id,
                          name(failure.status), failure.reason));
}

void QpContext::fail(ibv_event_type event, std::string_view reason) {
  raise(event);
  enter(IBV_QPS_ERR, reason);
}

void QpContext::stop() {
  if (state() == IBV_QPS_ERR) return;
  const bool has_work = !sends.empty() || holds_receive_ || own_receives_.posted() > 0;
  enter(IBV_QPS_ERR, has_work && !expects_flushes
                         ? "it was stopped with work outstanding, which ends in IBV_WC_WR_FLUSH_ERR"
                         : "");
  has_explained_late_posts_ = expects_flushes;
}

void QpContext::enter(ibv_qp_state error_state, std::string_view what) {
  attributes.qp_state = error_state;
  attributes.sq_draining = 0;
  has_explained_late_posts_ = false;
  const std::uint32_t flushed = flush();
  const bool takes_from_srq = srq != nullptr || xrc_srqs != nullptr;
  if (error_state == IBV_QPS_ERR && takes_from_srq) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
  last_error = what;
  if (what.empty()) return;
  notifier.explain("QP {:#x}: {}. The QP is now in {}{}", number, what, name(error_state),
                   flushed == 0 ? "" : text(", and flushed {}", counted(flushed, "request")));
}

std::uint32_t QpContext::flush() {
  std::uint32_t flushed = 0;
  for (; !sends.empty(); ++flushed) push(*send_cq, *sends.complete(IBV_WC_WR_FLUSH_ERR));
  // Requests in an SRQ are not this queue pair's to flush, except for one that it has claimed.
  while (state() == IBV_QPS_ERR && (holds_receive_ || own_receives_.posted() > 0)) {
    claim_receive(0);
    complete_receive({.status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_RECV}, false);
    ++flushed;
  }
  count(Counter::completions_flushed, flushed);
  return flushed;
}

void QpContext::settle_errors() {
  if (overrun_cq_ != nullptr && state() != IBV_QPS_ERR) {
    fail(IBV_EVENT_QP_FATAL,
         text("a completion was lost because CQ {} has overrun or failed; make a larger one",
              overrun_cq_->number()));
  }
  if (flush() > 0 && !std::exchange(has_explained_late_posts_, true)) {
    notifier.explain("QP {:#x} is in {}, so what is posted to it ends in IBV_WC_WR_FLUSH_ERR; {}",
                     number, name(state()),
                     state() == IBV_QPS_SQE ? "move it back to RTS" : "reset it and connect again");
  }
  overrun_cq_ = nullptr;
}

void QpContext::discard_work() {
  if (std::exchange(holds_receive_, false)) {
    if (ReceiveQueue* queue = receive_target(held_from_srq_).queue)
      queue->slot_counter().give_back(1);
  }
  if (send_cq != nullptr) send_cq->purge(number);
  if (receive_cq != nullptr && receive_cq != send_cq) receive_cq->purge(number);
  if (xrc_srqs != nullptr) {
    for (const auto& [srq_number, each] : *xrc_srqs) each.completions->purge(number);
  }
  sends.clear();
  own_receives_.clear();
}

}  // namespace verbena
