#include "fabric/control/tally.hpp"

#include <fcntl.h>

#include <cstdlib>

namespace verbena::control {

Result<os::Descriptor> Tally::create() {
  os::Descriptor file;
  if (const char* const folder = std::getenv(kVariable)) {
    // The folder is gone if we have outlived the run. Then nobody will ask.
    std::string path = text("{}/XXXXXX", folder);
    file = os::Descriptor{mkostemp(path.data(), O_CLOEXEC)};
    if (file && posix_fallocate(file.get(), 0, sizeof(Tally)) != 0) file = {};
  }
  return file ? std::move(file) : os::make_sealed_memory("verbena-tally", sizeof(Tally));
}

void Tally::add(const os::Descriptor& file, Sums& sums) {
  Tally tally;
  if (pread(file.get(), &tally, sizeof tally, 0) != sizeof tally) return;
  for (const auto& [device, counters] : tally.ports) {
    if (!device.view().empty()) sums[std::string{device.view()}] += counters;
  }
}

Tally::Sums Tally::add_up(const std::filesystem::path& folder) {
  Sums sums;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator{folder, ignored})
    add(os::Descriptor{open(entry.path().c_str(), O_RDONLY | O_CLOEXEC)}, sums);
  return sums;
}

}  // namespace verbena::control
