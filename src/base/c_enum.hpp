#pragma once

#include <cstring>
#include <type_traits>

namespace verbena {

// A C caller may put any number in an enum, where C++ may load only those in the enum's range.
template <typename Number, typename Enum>
requires std::is_enum_v<Enum> &&(sizeof(Number) == sizeof(Enum)) Number
    number_in(const Enum& value) {
  Number number{};
  std::memcpy(&number, &value, sizeof number);
  return number;
}

}  // namespace verbena
