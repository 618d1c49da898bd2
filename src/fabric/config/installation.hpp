#pragma once

#include "base/result.hpp"

/// Where the command and the library are. Each finds the other, so the pair can be moved anywhere.
namespace verbena {

std::string command_path();
/// The library's path, if LD_PRELOAD can name it.
Result<std::string> preloadable_library();

}  // namespace verbena
