#include "control/tally.hpp"

#include <fcntl.h>

#include <cstdlib>

namespace verbena::control {

Result<os::Mapped<Tally>> Tally::create() {
  os::Descriptor file;
  if (const char* const folder = std::getenv(kVariable)) {
    // The folder is gone if we have outlived the run. Then nobody will ask.
    std::string path = text("{}/XXXXXX", folder);
    file = os::Descriptor{mkostemp(path.data(), O_CLOEXEC)};
    if (file && posix_fallocate(file.get(), 0, sizeof(Tally)) != 0) file = {};
  }
  return os::map<Tally>(file.get());
}

std::map<std::string, Counters> Tally::add_up(const std::filesystem::path& folder) {
  std::map<std::string, Counters> sums;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator{folder, ignored}) {
    const os::Descriptor file{open(entry.path().c_str(), O_RDONLY | O_CLOEXEC)};
    Tally tally;
    if (read(file.get(), &tally, sizeof tally) != sizeof tally) continue;
    for (const auto& [device, counters] : tally.ports) {
      if (!device.view().empty()) sums[std::string{device.view()}] += counters;
    }
  }
  return sums;
}

}  // namespace verbena::control
