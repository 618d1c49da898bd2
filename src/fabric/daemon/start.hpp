#pragma once

#include "base/result.hpp"

namespace verbena {

/// Serves the listening socket on standard input until nobody has needed it for a moment.
Result<> run_daemon();

}  // namespace verbena
