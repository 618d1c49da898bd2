#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <set>

namespace verbena {

/// Numbered ranges of addresses, which may overlap. Those of about one length are kept together, so
/// a search knows how far back an overlapping one can start.
class RangeIndex {
 public:
  void insert(std::uintptr_t start, std::size_t length, std::uint32_t number) {
    ranges_.insert(make_range(start, length, number));
  }
  void erase(std::uintptr_t start, std::size_t length, std::uint32_t number) {
    ranges_.erase(make_range(start, length, number));
  }

  /// Calls `visit(number)` for each range that overlaps this one.
  template <class Visit>
  void for_each_overlap(std::uintptr_t start, std::size_t length, Visit visit) const {
    for (auto next = ranges_.begin(); next != ranges_.end();) {
      const unsigned order = next->order;
      next = ranges_.lower_bound({order, start - std::min<std::uintptr_t>(start, 1ULL << order)});
      for (; next != ranges_.end() && next->order == order && next->start < start + length;
           ++next) {
        if (next->end > start) visit(next->number);
      }
      next = ranges_.lower_bound({order + 1});
    }
  }

 private:
  struct Range {
    unsigned order;  ///< Its length is below two to this power.
    std::uintptr_t start = 0;
    std::uintptr_t end = 0;
    std::uint32_t number = 0;
    auto operator<=>(const Range&) const = default;
  };

  static Range make_range(std::uintptr_t start, std::size_t length, std::uint32_t number) {
    return {static_cast<unsigned>(std::bit_width(length)), start, start + length, number};
  }

  std::set<Range> ranges_;
};

}  // namespace verbena
