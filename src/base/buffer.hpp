#pragma once

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <span>
#include <type_traits>

namespace verbena {

/// Uninitialised storage for a queue, so that a deep queue costs only the pages it comes to use.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  explicit Buffer(std::size_t count, std::pmr::memory_resource* source = nullptr)
      : items_{nullptr, {source != nullptr ? source : std::pmr::new_delete_resource(), count}} {
    if (count > 0) items_.reset(static_cast<T*>(release().source->allocate(bytes(count), kAlign)));
  }

  std::size_t size() const { return release().count; }
  std::pmr::memory_resource* source() const { return release().source; }
  T& operator[](std::size_t index) const { return items_.get()[index]; }
  std::span<T> slice(std::size_t first, std::size_t count) const {
    return {items_.get() + first, count};
  }

 private:
  static constexpr std::size_t kAlign = 64;
  /// Whole cache lines, so that no two threads' queues share one.
  static constexpr std::size_t bytes(std::size_t count) {
    return (count * sizeof(T) + kAlign - 1) / kAlign * kAlign;
  }

  struct Release {
    std::pmr::memory_resource* source;
    std::size_t count;
    void operator()(T* items) const { source->deallocate(items, bytes(count), kAlign); }
  };
  const Release& release() const { return items_.get_deleter(); }

  std::unique_ptr<T, Release> items_;
};

}  // namespace verbena
