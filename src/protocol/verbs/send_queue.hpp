#pragma once

#include <optional>

#include "protocol/verbs/completion_queue.hpp"
#include "protocol/verbs/dma.hpp"
#include "protocol/verbs/work_request.hpp"

namespace verbena {

/// The requests that a queue pair has yet to complete. The engine's lock guards it.
/// Requests have running indexes: `head() <= index < tail()`.
class SendQueue {
 public:
  SendQueue(ibv_qp_type type, const ibv_qp_cap& capacity, bool signal_all,
            std::pmr::memory_resource* storage);

  std::uint64_t head() const { return head_; }
  std::uint64_t tail() const { return tail_; }
  std::uint32_t slots_used() const { return slots_.used(); }
  bool empty() const { return head_ == tail_; }
  SendWqe& operator[](std::uint64_t index) const { return wqes_[index & (wqes_.size() - 1)]; }
  Sges buffers(std::uint64_t index) const { return data(index).first((*this)[index].sge_count); }
  Bytes inline_data(std::uint64_t index) const {
    return {reinterpret_cast<const std::uint8_t*>(data(index).data()), (*this)[index].length};
  }

  Result<> post(const ibv_send_wr& request);
  /// Takes back the newest requests, which nothing has looked at yet.
  void unpost(std::uint32_t count);

  /// Removes the oldest request. If it was signaled or has failed, returns its completion, which
  /// will free its slot and those of the silent requests before it.
  std::optional<Completion> complete(ibv_wc_status status);

  /// Forgets all requests. Their completions must have been purged.
  void clear();

 private:
  std::span<ibv_sge> data(std::uint64_t index) const {
    return data_.slice((index & (wqes_.size() - 1)) * stride_, stride_);
  }
  Result<> store_buffers(const ibv_send_wr& request, SendWqe& wqe);
  Result<> store_target(const ibv_send_wr& request, SendWqe& wqe) const;
  [[gnu::cold]] Result<> refuse_full() const;

  ibv_qp_type type_;
  ibv_qp_cap capacity_;
  bool signal_all_;
  std::size_t stride_;  ///< The room beside each request, in scatter entries.
  Buffer<SendWqe> wqes_;
  Buffer<ibv_sge> data_;
  std::uint64_t head_ = 0;
  std::uint64_t tail_ = 0;
  std::uint32_t silent_ = 0;  ///< Finished without a completion, and still holding their slots.
  SlotCounter slots_;
};

}  // namespace verbena
