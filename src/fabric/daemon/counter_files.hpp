#pragma once

#include <map>
#include <string>

#include "base/counters.hpp"

namespace verbena {

/// What a port's `counters` and `hw_counters` folders hold, by the path of each file within the
/// port's.
std::map<std::string, std::uint64_t> counter_files(const Counters& counters);

}  // namespace verbena
