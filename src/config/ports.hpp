#pragma once

#include "config/settings.hpp"

namespace verbena {

/// The devices that these settings ask for, on this machine as it is now.
Result<std::vector<Port>> describe_ports(const Settings& settings);

}  // namespace verbena
