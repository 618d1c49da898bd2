#pragma once

#include <filesystem>
#include <map>

#include "base/counters.hpp"
#include "control/protocol.hpp"
#include "os/shared_memory.hpp"
#include "verbs/limits.hpp"

namespace verbena::control {

/// The port counters of one process. Under `verbena run --expect-traffic` they live in a file, so
/// they can be added up however the process ends and in whichever namespace it ran.
struct Tally {
  /// Names the folder for the files.
  static constexpr const char* kVariable = "VERBENA_TALLY";

  struct Entry {
    FixedText<64> device;
    Counters counters;
  };
  std::array<Entry, limits::kDevices> ports;

  static Result<os::Mapped<Tally>> create();

  /// The sums of all the files in a folder, by device.
  static std::map<std::string, Counters> add_up(const std::filesystem::path& folder);
};

}  // namespace verbena::control
