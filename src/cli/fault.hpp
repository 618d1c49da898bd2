#pragma once

#include "base/result.hpp"

namespace verbena {

/// Gives rules to all the programs of a fabric, or with "clear" takes all theirs away. It returns
/// once they hold, and prints those that it has been given so far.
Result<> change_faults(const std::string& fabric, const std::string& written);

}  // namespace verbena
