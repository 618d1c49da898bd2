#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "base/intrusive_list.hpp"

namespace verbena {

/// Eight queues, of which queue n gets n + 1 shares of the service while it is not empty.
template <class T>
class RoundRobin {
 public:
  static constexpr unsigned kClasses = 8;

  IntrusiveList<T>& queue(unsigned number) {
    // Time away earns no credit.
    if (queues_[number].empty()) served_[number] = std::max(served_[number], served_[current_]);
    maybe_used_ |= 1U << number;
    return queues_[number];
  }

  bool empty() const {
    for (unsigned rest = maybe_used_; rest != 0; rest &= rest - 1) {
      if (!queues_[lowest(rest)].empty()) return false;
    }
    return true;
  }

  /// The queue that is furthest behind its share. There must be one.
  IntrusiveList<T>& choose() {
    for (unsigned rest = maybe_used_; rest != 0; rest &= rest - 1) {
      const unsigned number = lowest(rest);
      if (!queues_[number].empty() &&
          (queues_[current_].empty() || served_[number] < served_[current_]))
        current_ = number;
    }
    return queues_[current_];
  }
  /// The chosen queue has had this much.
  void charge(std::uint64_t service) {
    served_[current_] += current_ == 0 ? service : service / (current_ + 1);
  }

 private:
  static unsigned lowest(unsigned bits) { return static_cast<unsigned>(std::countr_zero(bits)); }

  unsigned maybe_used_ = 0;
  unsigned current_ = 0;
  std::array<IntrusiveList<T>, kClasses> queues_;
  std::array<std::uint64_t, kClasses> served_{};
};

}  // namespace verbena
