#pragma once

#include <string>
#include <vector>

#include "base/result.hpp"

/// Running the user's program.
namespace verbena {

/// Returns only if it fails, with the status that a shell would give.
int become(const std::vector<std::string>& program);

/// Runs the program as a child, passes signals on to it, and returns its wait status.
Result<int> supervise(const std::vector<std::string>& program);

/// Ends this process as the signal ended the program. The first process of a PID namespace cannot
/// be so ended, and gets the exit status that a shell would give.
int die_by(int signal);

}  // namespace verbena
