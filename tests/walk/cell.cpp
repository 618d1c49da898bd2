#include "walk/cell.hpp"

namespace verbena::sim {

Cell::Cell(Host& host, std::uint32_t size, std::uint64_t seed, unsigned access, PdNumber domain)
    : keys_{host.dma.keys},
      memory_(size + 2 * kGuard, kGuardByte),
      versions_{random_bytes(size, seed)} {
  std::ranges::copy(latest(), &memory_[kGuard]);
  lkey = rkey = keys_.add_region({domain, address(), address(), size, access});
}

void Cell::will_hold(Bytes contents) {
  if (is_frozen_) return;
  Data next = latest();
  std::ranges::copy(contents.first(std::min(contents.size(), next.size())), next.begin());
  versions_.push_back(std::move(next));
}

void Cell::freeze() {
  check();
  versions_.assign(1, {bytes().begin(), bytes().end()});
  is_free_ = false;
  is_frozen_ = true;
}

void Cell::overwrite() {
  check();
  std::fill_n(&memory_[kGuard], size(), 0);
  is_free_ = true;
  freeze();
}

bool Cell::deregister() {
  if (!is_registered_ || !keys_.check_unbound(lkey)) return false;
  keys_.remove(lkey);
  is_registered_ = false;
  freeze();
  return true;
}

void Cell::check() const {
  for (const Bytes guard : {Bytes{memory_}.first(kGuard), Bytes{memory_}.last(kGuard)})
    expect(std::ranges::count(guard, kGuardByte) == kGuard, "a byte landed outside its region");
  const auto is_held = [this](const Data& version) { return std::ranges::equal(bytes(), version); };
  if (is_free_ || std::ranges::any_of(versions_, is_held)) return;
  expect(!is_frozen_, "memory changed after the program had it back");
  for (std::size_t at = 0; const std::uint8_t byte : bytes()) {
    expect(std::ranges::any_of(versions_, [&](const Data& version) { return version[at] == byte; }),
           "byte {} of a region has a value that no request, run once, would give it", at);
    ++at;
  }
}

}  // namespace verbena::sim
