#pragma once

#include <ctime>

#include "base/time.hpp"

namespace verbena::os {

inline Instant now() { return std::chrono::steady_clock::now(); }

}  // namespace verbena::os
