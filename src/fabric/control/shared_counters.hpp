#pragma once

#include <filesystem>
#include <map>

#include "base/counters.hpp"
#include "fabric/control/protocol.hpp"
#include "os/shared_memory.hpp"
#include "protocol/verbs/limits.hpp"

namespace verbena::control {

/// The port counters of one process. Under --expect-traffic or --strict they live in a folder, so
/// they can be added up however the process ends and in whichever namespace it ran.
struct SharedCounters {
  /// Names the folder for the files.
  static constexpr const char* kVariable = "VERBENA_TALLY";

  struct Entry {
    FixedText<64> device;
    Counters counters;
  };
  std::array<Entry, limits::kDevices> ports;

  using Sums = std::map<std::string, Counters>;  ///< By device.

  /// Its file, which is in memory unless a run is being counted.
  static Result<os::Descriptor> create();
  static void add(const os::Descriptor& file, Sums& sums);

  /// The sums of all the files in a folder, by device.
  static Sums add_up(const std::filesystem::path& folder);
};

}  // namespace verbena::control
