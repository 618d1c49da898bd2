#pragma once

#include "base/result.hpp"

namespace verbena {

/// Adds rules to all the programs of a fabric, or with "clear" removes all their rules. It returns
/// once the change is in effect, and prints the rules added so far.
Result<> change_faults(const std::string& fabric, const std::string& input);

}  // namespace verbena
