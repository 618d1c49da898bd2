#pragma once

#include <string>
#include <vector>

#include "base/result.hpp"

namespace verbena {

/// The program that `verbena demo` launches: this command again, as run_demo_pair().
std::vector<std::string> demo_command();

/// Forks, and has the two processes move checked data through the verbs library, as any would.
Result<> run_demo_pair();

}  // namespace verbena
