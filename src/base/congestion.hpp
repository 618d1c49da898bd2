#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace verbena {

/// The algorithms of congestion control. `none` is for comparisons, and users cannot choose it.
enum class Congestion : std::uint8_t { dcqcn, dctcp, timely, none };

inline constexpr std::array<std::string_view, 3> kCongestionNames{"dcqcn", "dctcp", "timely"};

/// The two ECN bits at the bottom of a traffic class.
inline constexpr std::uint8_t kEcnBits = 3;
inline constexpr std::uint8_t kEcnCapable = 2;
inline constexpr std::uint8_t kCongestionMet = 3;

}  // namespace verbena
