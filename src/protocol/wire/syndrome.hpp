#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "base/time.hpp"

namespace verbena::wire {

enum class Nak : std::uint8_t { sequence, invalid_request, remote_access, remote_operation };

/// The first byte of an ACK Extended Transport Header: what kind of answer this is, and five bits
/// that hold a credit count, an RNR timer or a NAK code.
struct Syndrome {
  enum class Kind : std::uint8_t { ack, rnr_nak, reserved, nak };

  std::uint8_t raw = 0;

  /// An ACK that tells how many receives are posted, rounded down to what five bits can say.
  static constexpr Syndrome ack(std::optional<std::uint32_t> credits) {
    if (!credits) return {kNoCreditCount};
    if (*credits < 2) return {static_cast<std::uint8_t>(*credits)};
    if (*credits >= 32768) return {30};
    const auto power = static_cast<unsigned>(std::bit_width(*credits)) - 1;
    return {static_cast<std::uint8_t>(2 * power + (*credits >> (power - 1) & 1))};
  }
  static constexpr Syndrome rnr_nak(std::uint8_t timer) {
    return {static_cast<std::uint8_t>(0x20 | timer)};
  }
  static constexpr Syndrome nak(Nak code) {
    return {static_cast<std::uint8_t>(0x60 | static_cast<unsigned>(code))};
  }

  constexpr Kind kind() const { return static_cast<Kind>(raw >> 5 & 3); }
  constexpr Nak nak_code() const { return static_cast<Nak>(value()); }
  constexpr std::optional<std::uint32_t> credits() const {
    if (value() == kNoCreditCount) return std::nullopt;
    return scale(value());
  }
  /// How long to wait before sending again. Code 0 is the longest wait, not the shortest.
  constexpr Duration rnr_delay() const { return 10us * scale(value() == 0 ? 32 : value()); }

 private:
  static constexpr std::uint8_t kNoCreditCount = 31;

  constexpr unsigned value() const { return raw & 0x1FU; }
  /// Credits and RNR timers share one series: 0, 1, 2, 3, 4, 6, 8, 12, 16, 24...
  static constexpr std::uint32_t scale(unsigned code) {
    return code < 2 ? code : (2 + (code & 1)) << (code / 2 - 1);
  }
};

static_assert(Syndrome::ack(5).credits() == 4 && Syndrome::ack(100).credits() == 96);
static_assert(Syndrome::rnr_nak(0).rnr_delay() == 655'360us);
static_assert(Syndrome::rnr_nak(1).rnr_delay() == 10us);
static_assert(Syndrome::rnr_nak(12).rnr_delay() == 640us);
static_assert(Syndrome::rnr_nak(31).rnr_delay() == 491'520us);

}  // namespace verbena::wire
