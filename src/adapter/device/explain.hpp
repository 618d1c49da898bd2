#pragma once

#include <string_view>

namespace verbena {

/// Prints "verbena: " and the line to standard error, unless the user asked for quiet or the
/// process is printing too many. Any thread may call it, with or without locks.
void explain(std::string_view line);

}  // namespace verbena
