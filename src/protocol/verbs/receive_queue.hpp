#pragma once

#include <array>
#include <unordered_map>

#include "protocol/verbs/completion_queue.hpp"
#include "protocol/verbs/dma.hpp"
#include "protocol/verbs/limits.hpp"

namespace verbena {

/// A receive request, taken off its queue to be filled.
struct Receive {
  std::uint64_t wr_id;
  std::uint64_t capacity;
  std::uint32_t sge_count;
  std::array<ibv_sge, limits::kSges> sges;

  Sges buffers() const { return Sges{sges}.first(sge_count); }
};

/// The receive queue of one queue pair, or a shared one. The engine's lock guards it.
class ReceiveQueue {
 public:
  /// Storage for `depth` requests. It is made apart so that resizing need not allocate in a lock.
  struct Ring {
    struct Request {
      std::uint64_t wr_id;
      std::uint32_t sge_count;
    };
    Ring(std::uint32_t depth, std::uint32_t max_sge, std::pmr::memory_resource* storage)
        : requests{depth, storage}, sges{std::size_t{depth} * max_sge, storage} {}

    Buffer<Request> requests;
    Buffer<ibv_sge> sges;
  };

  ReceiveQueue(PdNumber domain, std::uint32_t depth, std::uint32_t max_sge,
               std::pmr::memory_resource* storage = nullptr)
      : domain_{domain}, max_sge_{max_sge}, ring_{depth, max_sge, storage} {}

  PdNumber domain() const { return domain_; }
  std::uint32_t depth() const { return static_cast<std::uint32_t>(ring_.requests.size()); }
  std::uint32_t max_sge() const { return max_sge_; }
  std::uint32_t posted() const { return posted_; }
  /// How many requests have ever been taken.
  std::uint64_t head() const { return head_; }
  SlotCounter& slot_counter() { return slots_; }

  Result<> post(const ibv_recv_wr& request);
  /// Takes the oldest request. There must be one.
  void take(Receive& receive, Notifier& notifier);
  /// Forgets what is posted, without completions.
  void clear();
  /// Moves the requests into `ring`, which gets the old storage in exchange.
  Result<> resize(Ring& ring);

  /// Raises the limit event, once, when fewer than `limit` requests remain. Zero disarms it.
  void set_limit(std::uint32_t limit, EventTarget& target);
  std::uint32_t limit() const { return limit_; }

 private:
  std::uint32_t slot(std::uint32_t nth) const;
  std::span<ibv_sge> sges_at(const Ring& ring, std::uint32_t index) const {
    return ring.sges.slice(std::size_t{index} * max_sge_, max_sge_);
  }

  PdNumber domain_;
  std::uint32_t max_sge_;
  Ring ring_;
  std::uint64_t head_ = 0;
  std::uint32_t oldest_ = 0;
  std::uint32_t posted_ = 0;
  SlotCounter slots_;
  std::uint32_t limit_ = 0;
  EventTarget* limit_target_ = nullptr;
};

/// A receive queue, and the CQ in which its requests complete.
struct ReceiveTarget {
  ReceiveQueue* queue = nullptr;
  CompletionQueue* completions = nullptr;
};

/// The SRQs of an XRC domain in this process, by the numbers that packets name them with.
using XrcSrqs = std::unordered_map<std::uint32_t, ReceiveTarget>;

}  // namespace verbena
