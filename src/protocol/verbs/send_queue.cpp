#include "protocol/verbs/send_queue.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/c_enum.hpp"
#include "base/psn.hpp"
#include "protocol/verbs/names.hpp"

namespace verbena {
namespace {

std::size_t stride_for(const ibv_qp_cap& capacity) {
  const std::size_t inline_entries =
      (capacity.max_inline_data + sizeof(ibv_sge) - 1) / sizeof(ibv_sge);
  return std::max<std::size_t>(capacity.max_send_sge, inline_entries);
}

Result<> store_binding(const ibv_send_wr& request, SendWqe& wqe) {
  const auto& [window, new_key, info] = request.bind_mw;
  if (window == nullptr || (info.mr == nullptr && info.length != 0)) {
    return refuse(EINVAL, "a bind needs bind_mw.mw and bind_mw.bind_info.mr");
  }
  if (const unsigned extra = info.mw_access_flags &
                             ~(kRemoteAccess | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_LOCAL_WRITE)) {
    return refuse(EINVAL, "a window does not take {}", access_names(extra));
  }
  wqe.binding = {.window = window->rkey,
                 .new_key = new_key,
                 .region = info.mr != nullptr ? info.mr->lkey : 0,
                 .access = info.mw_access_flags,
                 .address = info.addr,
                 .length = info.length};
  return {};
}

}  // namespace

SendQueue::SendQueue(ibv_qp_type type, const ibv_qp_cap& capacity, bool signal_all,
                     std::pmr::memory_resource* storage)
    : type_{type},
      capacity_{capacity},
      signal_all_{signal_all},
      stride_{stride_for(capacity)},
      wqes_{std::bit_ceil(capacity.max_send_wr), storage},
      data_{wqes_.size() * stride_, storage} {}

Result<> SendQueue::post(const ibv_send_wr& request) {
  const auto opcode = number_in<std::uint32_t>(request.opcode);
  if (!offers(type_, opcode)) {
    return refuse(EINVAL, "{} QPs do not run {} ({})", name(type_), name(request.opcode), opcode);
  }
  if ((request.send_flags & IBV_SEND_IP_CSUM) != 0) {
    return refuse(EOPNOTSUPP, "the device offloads no IP checksums; leave out IBV_SEND_IP_CSUM");
  }
  if (slots_.used() >= capacity_.max_send_wr) return refuse_full();

  SendWqe& wqe = (*this)[tail_];
  wqe.wr_id = request.wr_id;
  wqe.opcode = request.opcode;
  wqe.forced_status = IBV_WC_SUCCESS;
  wqe.flags = request.send_flags | (signal_all_ ? IBV_SEND_SIGNALED : 0);
  VERBENA_CHECK(store_buffers(request, wqe));
  VERBENA_CHECK(store_target(request, wqe));
  ++tail_;
  slots_.take();
  return {};
}

Result<> SendQueue::store_buffers(const ibv_send_wr& request, SendWqe& wqe) {
  wqe.length = wqe.sge_count = 0;
  if (!wqe.traits().sends_data) wqe.flags &= ~unsigned{IBV_SEND_INLINE};
  if (wqe.traits().is_local) return {};

  const auto count = static_cast<std::uint32_t>(request.num_sge);
  if (count > std::max(capacity_.max_send_sge, wqe.has(IBV_SEND_INLINE) ? 1U : 0U)) {
    return refuse(EINVAL, "num_sge is {}, but max_send_sge is {}; create the QP with more",
                  request.num_sge, capacity_.max_send_sge);
  }
  if (count > 0 && request.sg_list == nullptr) return refuse(EINVAL, "sg_list is NULL");
  const Sges buffers{request.sg_list, count};
  for (const ibv_sge& sge : buffers) wqe.length += sge.length;

  if (!wqe.has(IBV_SEND_INLINE)) {
    wqe.sge_count = count;
    std::ranges::copy(buffers, data(tail_).begin());
    return {};
  }
  // An atomic write's operand always travels inline, in room that one scatter entry leaves.
  const bool is_operand =
      wqe.traits().is_word && wqe.length == sizeof(std::uint64_t) && stride_ > 0;
  if (wqe.length > capacity_.max_inline_data && !is_operand) {
    return refuse(EINVAL, "{} are inline, but max_inline_data is {}; create the QP with more",
                  counted(wqe.length, "byte"), capacity_.max_inline_data);
  }
  Writer out{{reinterpret_cast<std::uint8_t*>(data(tail_).data()), wqe.length}};
  for (const ibv_sge& sge : buffers) {
    if (sge.length == 0) continue;
    if (sge.addr == 0) return refuse(EINVAL, "inline data is at address 0");
    out.put_bytes({reinterpret_cast<const std::uint8_t*>(sge.addr), sge.length});
  }
  return {};
}

Result<> SendQueue::store_target(const ibv_send_wr& request, SendWqe& wqe) const {
  const bool invalidates = wqe.opcode == IBV_WR_SEND_WITH_INV || wqe.opcode == IBV_WR_LOCAL_INV;
  wqe.trailer = invalidates ? request.invalidate_rkey : big_endian(request.imm_data);
  wqe.srq_number = request.qp_type.xrc.remote_srqn;

  if (type_ == IBV_QPT_UD) {
    const auto& [handle, qpn, qkey] = request.wr.ud;
    if (handle == nullptr) return refuse(EINVAL, "wr.ud.ah is NULL; make one with ibv_create_ah");
    wqe.datagram = {static_cast<const AddressHandle*>(handle)->av, qpn & kMax24Bits, qkey};
  } else if (wqe.opcode == IBV_WR_BIND_MW) {
    return store_binding(request, wqe);
  } else if (wqe.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wqe.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    const auto& atomic = request.wr.atomic;
    wqe.remote = {atomic.remote_addr, atomic.rkey, atomic.compare_add, atomic.swap};
  } else {
    wqe.remote = {request.wr.rdma.remote_addr, request.wr.rdma.rkey, 0, 0};
  }
  return {};
}

Result<> SendQueue::refuse_full() const {
  const auto pending = static_cast<std::uint32_t>(tail_ - head_);
  const std::uint32_t used = capacity_.max_send_wr;
  std::uint32_t unsignaled = silent_;
  for (std::uint64_t index = head_; index != tail_; ++index)
    unsignaled += (*this)[index].has(IBV_SEND_SIGNALED) ? 0U : 1U;
  if (used > 0 && unsignaled == used) {
    return refuse(ENOMEM,
                  "the send queue is full of {}, and only a polled completion frees their slots; "
                  "set IBV_SEND_SIGNALED on some before it fills",
                  counted(used, "unsignaled request"));
  }
  return refuse(
      ENOMEM,
      "the send queue is full: of its {}, {} are in progress, {} finished unsignaled and "
      "{} wait to be polled; a slot is free once its completion, or a later one, is polled",
      counted(used, "slot"), pending, silent_, used - pending - silent_);
}

void SendQueue::unpost(std::uint32_t count) {
  tail_ -= count;
  slots_.give_back(count);
}

std::optional<Completion> SendQueue::complete(ibv_wc_status status) {
  const SendWqe& wqe = (*this)[head_++];
  ++silent_;
  if (status == IBV_WC_SUCCESS && !wqe.has(IBV_SEND_SIGNALED)) return std::nullopt;
  return Completion{.wc = {.wr_id = wqe.wr_id,
                           .status = status,
                           .opcode = wqe.traits().completes_as,
                           .byte_len = static_cast<std::uint32_t>(wqe.length)},
                    .queue = &slots_,
                    .slots = std::exchange(silent_, 0)};
}

void SendQueue::clear() {
  slots_.give_back(slots_.used());
  head_ = tail_;
  silent_ = 0;
}

}  // namespace verbena
