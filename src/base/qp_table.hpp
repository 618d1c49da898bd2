#pragma once

#include <array>
#include <memory>

#include "base/qpn.hpp"

namespace verbena {

/// A pointer for each of some QPs of one process, by the low 16 bits of their numbers.
template <class Pointer>
class QpTable {
 public:
  using Element = typename std::pointer_traits<Pointer>::element_type;

  /// Null if there is none.
  Element* find(Qpn qpn) const {
    const Page* const page = pages_[page_of(qpn)].get();
    return page != nullptr ? std::to_address(page->entries[qpn % kPageSize]) : nullptr;
  }

  void insert(Qpn qpn, Pointer entry) {
    std::unique_ptr<Page>& page = pages_[page_of(qpn)];
    if (!page) page = std::make_unique<Page>();
    page->entries[qpn % kPageSize] = std::move(entry);
    ++page->used;
  }

  /// It must be there.
  void erase(Qpn qpn) {
    std::unique_ptr<Page>& page = pages_[page_of(qpn)];
    page->entries[qpn % kPageSize] = nullptr;
    if (--page->used == 0) page.reset();
  }

  /// `visit` may erase the entry that it is given.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const std::unique_ptr<Page>& page : pages_) {
      for (unsigned index = 0; page && index < kPageSize; ++index) {
        if (page->entries[index]) visit(*page->entries[index]);
      }
    }
  }

 private:
  static constexpr unsigned kPageSize = 256;
  struct Page {
    std::array<Pointer, kPageSize> entries{};
    unsigned used = 0;
  };

  static constexpr unsigned page_of(Qpn qpn) { return qpn % kQpsPerSlot / kPageSize; }

  std::array<std::unique_ptr<Page>, kQpsPerSlot / kPageSize> pages_;
};

}  // namespace verbena
