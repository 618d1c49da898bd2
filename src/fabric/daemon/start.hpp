#pragma once

#include "base/result.hpp"

namespace verbena {

/// Serves the listening socket on standard input, and returns once it has had no client for a
/// second.
Result<> run_daemon();

}  // namespace verbena
