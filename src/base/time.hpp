#pragma once

#include <chrono>
#include <ctime>
#include <utility>

namespace verbena {

using Duration = std::chrono::nanoseconds;

/// A moment of real or simulated time. The protocol core is told the time and never asks for it.
using Instant = std::chrono::time_point<std::chrono::steady_clock, Duration>;

inline constexpr Instant kNever = Instant::max();

using namespace std::chrono_literals;

/// The time of one step. It is read when someone first asks, so a step that sets and checks no
/// timer costs no reading.
class Clock {
 public:
  explicit Clock(Instant (*read)()) : read_{read} {}
  Clock(Instant now) : now_{now} {}  // NOLINT(*-explicit-*)

  Instant now() const {
    if (read_ != nullptr) now_ = std::exchange(read_, nullptr)();
    return now_;
  }
  /// Reads nothing for a deadline that is not set.
  bool has_reached(Instant deadline) const { return deadline != kNever && now() >= deadline; }

 private:
  mutable Instant (*read_)() = nullptr;
  mutable Instant now_;
};

constexpr timespec to_timespec(Duration duration) {
  return {.tv_sec = duration / 1s, .tv_nsec = (duration % 1s).count()};
}

constexpr double in_milliseconds(Duration duration) {
  return std::chrono::duration<double, std::milli>{duration}.count();
}

}  // namespace verbena
