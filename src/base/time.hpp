#pragma once

#include <chrono>

namespace verbena {

using Duration = std::chrono::nanoseconds;

/// A moment of real or simulated time. The protocol core is told the time and never asks for it.
using Instant = std::chrono::time_point<std::chrono::steady_clock, Duration>;

inline constexpr Instant kNever = Instant::max();

using namespace std::chrono_literals;

constexpr double in_milliseconds(Duration duration) {
  return std::chrono::duration<double, std::milli>{duration}.count();
}

}  // namespace verbena
