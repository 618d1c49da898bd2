#pragma once

#include <infiniband/verbs.h>

#include <deque>
#include <vector>

#include "base/qpn.hpp"
#include "base/range_index.hpp"
#include "base/result.hpp"

namespace verbena {

/// Names a protection domain. Numbers are not reused.
enum class PdNumber : std::uint32_t {};

inline constexpr unsigned kRemoteAccess =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

enum class Backing : std::uint8_t {
  mapped,     ///< Checked at registration, and used directly.
  on_demand,  ///< May be unmapped at any time, so the kernel does the copying.
  checked,    ///< Should stay mapped, but has not, or is under --strict.
  null,       ///< Reads as zeros and forgets what is written.
};

/// Bytes of this process that a key has granted access to.
struct Extent {
  std::uint8_t* data;
  Backing backing;
};

struct Region {
  PdNumber domain{};
  std::uint64_t iova = 0;
  std::uintptr_t start = 0;
  std::uint64_t length = 0;
  unsigned access = 0;
  Backing backing = Backing::mapped;

  /// Subtracts rather than adds: `address + size` is the peer's to overflow.
  constexpr bool contains(std::uint64_t address, std::uint64_t size) const {
    return address >= iova && address - iova <= length && size <= length - (address - iova);
  }
};

/// Who presents a key, and which IBV_ACCESS right they need. A local read needs none.
struct Accessor {
  PdNumber domain;
  Qpn qpn = 0;
  unsigned needs = 0;
};

/// A request to bind a window, in keys and not pointers: either object may go before it runs.
struct WindowBinding {
  std::uint32_t window;  ///< Any key that the window has had.
  std::uint32_t new_key;
  std::uint32_t region;
  unsigned access;
  std::uint64_t address;
  std::uint64_t length;
};

/// A process's memory regions and windows. A key is a 24-bit index and an 8-bit tag.
class KeyTable {
 public:
  /// `seed` sets where keys start, so that one process's key is unlikely to work in another.
  explicit KeyTable(std::uint32_t seed);

  std::uint32_t add_region(const Region& region);
  std::uint32_t add_window(PdNumber domain, ibv_mw_type type);
  const Region& region(std::uint32_t key) const;
  /// Fails while a window is bound to the region.
  Result<> check_unbound(std::uint32_t key) const;
  void replace_region(std::uint32_t key, const Region& region);
  void remove(std::uint32_t key);
  /// The regions that overlap this range are no longer sure to be mapped.
  void mark_unmapped(std::uintptr_t start, std::size_t length);

  Result<> bind(const WindowBinding& binding, const Accessor& binder);
  Result<> invalidate(std::uint32_t key, const Accessor& invalidator);

  /// The one place where an address from a work request or a peer becomes memory.
  /// It fails with ENOENT for a dead key, EXDEV for a stranger's, EACCES or ERANGE.
  Result<Extent> translate(const ibv_sge& range, const Accessor& accessor) const;

 private:
  enum class Kind : std::uint8_t { free, region, window_1, window_2 };

  struct Entry {
    Region region;
    std::uint32_t key = 0;
    Kind kind = Kind::free;
    bool is_valid = false;      ///< False for a window that is not bound.
    std::uint32_t parent = 0;   ///< For a bound window, its region's key.
    Qpn bound_through = 0;      ///< A type 2 window works on this QP alone.
    std::uint32_t windows = 0;  ///< For a region, how many windows are bound to it.
  };

  std::uint32_t index_of(std::uint32_t key) const { return (key >> 8) - first_index_; }
  const Entry* find(std::uint32_t key) const;
  Entry& allocate(Kind kind);
  void unbind(Entry& window);
  Result<> check_parent(const WindowBinding& binding, PdNumber domain) const;
  [[gnu::cold]] Error explain(const ibv_sge& range, const Accessor& accessor) const;

  std::uint32_t first_index_;
  std::vector<Entry> entries_;
  std::deque<std::uint32_t> free_;
  RangeIndex mapped_;  ///< The regions that were registered as mapped, by key.
};

}  // namespace verbena
