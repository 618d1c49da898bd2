#pragma once

#include "fabric/config/settings.hpp"

namespace verbena {

/// The exit status for a failure of ours and not the program's, as with env and timeout.
inline constexpr int kLauncherFailure = 125;

/// Execs the program. To check its traffic or --strict errors, or as the first process of a PID
/// namespace, it runs it as a child instead. Returns an exit status.
Result<int> launch(const Settings& settings, const std::vector<std::string>& program);

/// Prints commands that give a shell the environment that launch() gives a program.
Result<> print_exports(const Settings& settings);

}  // namespace verbena
