#include "fabric/control/shared_counters.hpp"

#include <fcntl.h>

#include <cstdlib>

namespace verbena::control {

Result<os::Descriptor> SharedCounters::create() {
  os::Descriptor file;
  if (const char* const folder = std::getenv(kVariable)) {
    // The folder is gone if we have outlived the run. Then nobody will ask.
    std::string path = text("{}/XXXXXX", folder);
    file = os::Descriptor{mkostemp(path.data(), O_CLOEXEC)};
    if (file && posix_fallocate(file.get(), 0, sizeof(SharedCounters)) != 0) file = {};
  }
  return file ? std::move(file) : os::make_sealed_memory("verbena-tally", sizeof(SharedCounters));
}

void SharedCounters::add(const os::Descriptor& file, Sums& sums) {
  SharedCounters shared_counters;
  if (pread(file.get(), &shared_counters, sizeof shared_counters, 0) != sizeof shared_counters)
    return;
  for (const auto& [device, counters] : shared_counters.ports) {
    if (!device.view().empty()) sums[std::string{device.view()}] += counters;
  }
}

SharedCounters::Sums SharedCounters::add_up(const std::filesystem::path& folder) {
  Sums sums;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator{folder, ignored})
    add(os::Descriptor{open(entry.path().c_str(), O_RDONLY | O_CLOEXEC)}, sums);
  return sums;
}

}  // namespace verbena::control
