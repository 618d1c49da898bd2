#pragma once

#include <algorithm>
#include <cstdint>

#include "base/bytes.hpp"
#include "base/time.hpp"

namespace verbena {

/// Bounds what all queue pairs together have in flight to one process, so that its socket does not
/// overflow. It counts what packets cost in a socket's buffer. It halves on loss and grows back.
class SendWindow {
 public:
  static constexpr std::uint64_t kUnlimited = 1ULL << 40;

  /// Linux charges a socket up to twice a packet's size, and for its bookkeeping besides.
  static constexpr std::uint64_t cost(std::uint64_t bytes, std::uint64_t packets) {
    return 2 * bytes + KiB * packets;
  }

  explicit SendWindow(std::uint64_t ceiling) : ceiling_{ceiling}, limit_{ceiling} {}

  std::uint64_t limit() const { return limit_; }
  bool is_full() const { return in_flight_ >= limit_; }

  void take(std::uint64_t cost) { in_flight_ += cost; }
  void release(std::uint64_t cost) { in_flight_ -= cost; }

  void on_delivered(std::uint64_t cost) {
    if (limit_ < ceiling_) limit_ = std::min(ceiling_, limit_ + 1 + kGrowth * cost / limit_);
  }
  void on_loss() {
    if (ceiling_ != kUnlimited) limit_ = std::max(limit_ / 2, std::min(kFloor, ceiling_));
  }

 private:
  static constexpr std::uint64_t kGrowth = 32 * KiB;  ///< For each round trip.
  static constexpr std::uint64_t kFloor = 128 * KiB;

  std::uint64_t ceiling_;
  std::uint64_t limit_;
  std::uint64_t in_flight_ = 0;
};

/// What the transport needs to know of the way to one peer process.
struct Carrier {
  std::uint32_t train_bytes;  ///< The longest train of packets it takes; 0 if it takes none.
  Duration min_timeout;
  SendWindow window;

  std::uint32_t max_payload(std::uint32_t mtu) const { return std::max(train_bytes, mtu); }
};

}  // namespace verbena
