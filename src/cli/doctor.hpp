#pragma once

#include "fabric/config/settings.hpp"

namespace verbena {

/// Prints what this machine allows, and how to fix what it does not. Returns an exit status:
/// failure if programs could not run with these settings.
int run_doctor(const Settings& settings);

}  // namespace verbena
