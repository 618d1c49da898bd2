#pragma once

#include <cstdint>

namespace verbena {

inline constexpr std::uint32_t kMax24Bits = 0xFF'FFFF;

/// A packet sequence number. It wraps at 2^24, so it has no operator<.
class Psn {
 public:
  constexpr Psn() = default;
  constexpr explicit Psn(std::uint32_t raw) : value_{raw & kMax24Bits} {}

  constexpr std::uint32_t value() const { return value_; }
  constexpr Psn operator+(std::uint32_t packets) const { return Psn{value_ + packets}; }
  constexpr Psn operator-(std::uint32_t packets) const { return Psn{value_ - packets}; }
  constexpr bool operator==(const Psn&) const = default;

  /// Packets ahead of `base`, in [-2^23, 2^23). Negative means behind.
  constexpr std::int32_t ahead_of(Psn base) const {
    return static_cast<std::int32_t>((value_ - base.value_) << 8) >> 8;
  }

 private:
  std::uint32_t value_ = 0;
};

static_assert(Psn{0xFF'FFFF} + 1 == Psn{0} && Psn{1}.ahead_of(Psn{0xFF'FFFE}) == 3);

}  // namespace verbena
