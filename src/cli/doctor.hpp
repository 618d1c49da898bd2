#pragma once

#include "fabric/config/settings.hpp"

namespace verbena {

/// Prints what this machine allows, and how to mend what it does not. Returns an exit status:
/// failure if programs could not run with these settings.
int examine_machine(const Settings& settings);

}  // namespace verbena
