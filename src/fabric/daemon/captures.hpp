#pragma once

#include "fabric/daemon/event_loop.hpp"
#include "lab/capture/file.hpp"

namespace verbena {

/// The capture files that the fabric's processes record in.
class Captures {
 public:
  explicit Captures(EventLoop& loop) : loop_{loop} {}

  /// Processes that bring the same file share one. It is open while a copy of the result exists.
  Result<std::shared_ptr<capture::File>> open(os::Descriptor file);
  /// Writes all that has been sent so far.
  void flush();

 private:
  struct Open {
    Open(EventLoop& loop, std::unique_ptr<capture::File> opened)
        : file{std::move(opened)}, watch{loop, file->fd(), [this] { file->take_blocks(); }} {}
    Open(const Open&) = delete;
    Open& operator=(const Open&) = delete;
    ~Open() { file->take_blocks(); }

    std::unique_ptr<capture::File> file;
    EventLoop::Watch watch;
  };

  EventLoop& loop_;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<Open>> files_;
};

}  // namespace verbena
