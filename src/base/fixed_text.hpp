#pragma once

#include <array>
#include <cstring>
#include <string_view>

namespace verbena {

/// Text that can go to another process as it is. What does not fit is cut off.
template <std::size_t Size>
struct FixedText {
  std::array<char, Size> letters{};

  FixedText() = default;
  FixedText(std::string_view value) { value.copy(letters.data(), Size); }  // NOLINT(*-explicit-*)
  std::string_view view() const { return {letters.data(), strnlen(letters.data(), Size)}; }
};

}  // namespace verbena
