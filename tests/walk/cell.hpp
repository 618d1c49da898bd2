#pragma once

#include "simulator/endpoint.hpp"

namespace verbena::sim {

/// Ends the walk unless the model holds.
template <class... Args>
void expect(bool holds, fmt::format_string<Args...> otherwise, Args&&... arguments) {
  if (!holds) throw std::logic_error{vtext(otherwise, fmt::make_format_args(arguments...))};
}

/// The model of memory: one registered buffer, the guard bytes around it, and all that it may hold.
/// A request that fails may have been carried out in part, so each byte may be of any version.
class Cell {
 public:
  Cell(Host& host, std::uint32_t size, std::uint64_t seed, unsigned access, PdNumber domain);
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;

  std::uint32_t size() const { return static_cast<std::uint32_t>(memory_.size()) - 2 * kGuard; }
  std::uint64_t address() const { return reinterpret_cast<std::uintptr_t>(&memory_[kGuard]); }
  Bytes bytes() const { return Bytes{memory_}.subspan(kGuard, size()); }

  /// What it holds once all that has been posted for it has run.
  const Data& latest() const { return versions_.back(); }
  std::size_t version() const { return versions_.size(); }
  void will_hold(Bytes contents);
  /// For a receive buffer, in which any message may start to land.
  void may_hold_anything() { is_free_ = true; }

  /// From now on the adapter must leave it alone.
  void freeze();
  bool is_frozen() const { return is_frozen_; }
  /// As a program may once it has its buffer back.
  void overwrite();
  /// Fails while a window is bound to it.
  bool deregister();

  void check() const;

  std::uint32_t lkey;
  std::uint32_t rkey;    ///< The region's key, or that of a window.
  bool is_read = false;  ///< A later write must be fenced.

 private:
  static constexpr std::uint32_t kGuard = 16;
  static constexpr std::uint8_t kGuardByte = 0xA5;

  KeyTable& keys_;
  Data memory_;
  std::vector<Data> versions_;
  bool is_free_ = false;
  bool is_frozen_ = false;
  bool is_registered_ = true;
};

}  // namespace verbena::sim
