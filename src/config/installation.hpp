#pragma once

#include <string>

/// Where the command and the library are. Each finds the other, so the pair can be moved anywhere.
namespace verbena {

std::string command_path();
std::string library_path();

}  // namespace verbena
