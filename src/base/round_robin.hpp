#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "base/intrusive_list.hpp"

namespace verbena {

/// Eight waiting lines, of which line n gets n + 1 shares of the service while it is not empty.
template <class T>
class RoundRobin {
 public:
  static constexpr unsigned kClasses = 8;

  IntrusiveList<T>& line(unsigned number) {
    // Time away earns no credit.
    if (lines_[number].empty()) served_[number] = std::max(served_[number], served_[current_]);
    maybe_used_ |= 1U << number;
    return lines_[number];
  }

  bool empty() const {
    for (unsigned rest = maybe_used_; rest != 0; rest &= rest - 1) {
      if (!lines_[lowest(rest)].empty()) return false;
    }
    return true;
  }

  /// The line that is furthest behind its share. There must be one.
  IntrusiveList<T>& choose() {
    for (unsigned rest = maybe_used_; rest != 0; rest &= rest - 1) {
      const unsigned number = lowest(rest);
      if (!lines_[number].empty() &&
          (lines_[current_].empty() || served_[number] < served_[current_]))
        current_ = number;
    }
    return lines_[current_];
  }
  /// The chosen line has had this much.
  void charge(std::uint64_t service) {
    served_[current_] += current_ == 0 ? service : service / (current_ + 1);
  }

 private:
  static unsigned lowest(unsigned bits) { return static_cast<unsigned>(std::countr_zero(bits)); }

  unsigned maybe_used_ = 0;
  unsigned current_ = 0;
  std::array<IntrusiveList<T>, kClasses> lines_;
  std::array<std::uint64_t, kClasses> served_{};
};

}  // namespace verbena
