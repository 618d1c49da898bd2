#pragma once

#include <array>
#include <string>

namespace verbena::os {

/// The calls that led to a point.
struct Stack {
  std::array<void*, 20> frames{};

  static Stack here();
  /// A line for each frame outside this library, with its function where the file has symbols.
  std::string describe() const;
  auto operator<=>(const Stack&) const = default;
};

}  // namespace verbena::os
