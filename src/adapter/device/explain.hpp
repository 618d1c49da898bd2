#pragma once

#include <string_view>

namespace verbena {

/// Prints "verbena: " and the line to standard error, unless the user asked for quiet or the
/// process is printing too many. It does not wait for room there. Call it with no lock held.
void explain(std::string_view line);
/// The same under a lock. The line waits in the os::ErrorLog.
void log_explanation(std::string_view line);

}  // namespace verbena
