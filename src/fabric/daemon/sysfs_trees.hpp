#pragma once

#include <filesystem>

#include "fabric/control/shared_counters.hpp"
#include "os/scratch_folder.hpp"
#include "protocol/verbs/port.hpp"

namespace verbena {

/// Real folders that hold what /sys and /dev would show for a set of devices. The preloaded library
/// redirects those paths here. The destructor removes them.
class SysfsTrees {
 public:
  /// The root of the tree for these devices, which is written on first use.
  Result<std::string> find(const std::vector<Port>& ports);

  /// Brings the counters of every tree up to date.
  void update_counters(const control::SharedCounters::Sums& counters);

 private:
  struct PortCounters {
    std::string device;
    std::map<std::string, std::uint64_t> counters;
  };

  std::unique_ptr<os::ScratchFolder> folder_;
  std::map<std::filesystem::path, PortCounters> ports_;
};

}  // namespace verbena
