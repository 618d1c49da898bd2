#pragma once

#include <map>
#include <string>

#include "base/counters.hpp"

namespace verbena {

/// The files of a port's `counters` and `hw_counters` folders. Paths are relative to the port's
/// folder.
std::map<std::string, std::uint64_t> counter_files(const Counters& counters);

}  // namespace verbena
