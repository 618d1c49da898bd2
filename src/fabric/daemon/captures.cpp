#include "fabric/daemon/captures.hpp"

#include <sys/stat.h>

namespace verbena {

Result<std::shared_ptr<capture::File>> Captures::open(os::Descriptor file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode))
    return refuse(EINVAL, "a capture must be an ordinary file");
  std::erase_if(files_, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<OpenFile>& known = files_[{status.st_dev, status.st_ino}];
  std::shared_ptr<OpenFile> shared = known.lock();
  if (!shared) {
    VERBENA_TRY(created, capture::File::create(std::move(file)));
    known = shared = std::make_shared<OpenFile>(loop_, std::move(created));
  }
  return std::shared_ptr<capture::File>{shared, shared->file.get()};
}

void Captures::flush() {
  for (const auto& [identity, weak] : files_) {
    if (const auto shared = weak.lock()) shared->file->take_blocks();
  }
}

}  // namespace verbena
