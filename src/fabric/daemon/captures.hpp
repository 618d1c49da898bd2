#pragma once

#include "fabric/daemon/event_loop.hpp"
#include "lab/capture/file.hpp"

namespace verbena {

/// The capture files that the fabric's processes record in.
class Captures {
 public:
  explicit Captures(EventLoop& loop) : loop_{loop} {}

  /// Processes that pass the same file share one writer. It stays open while a copy of the result
  /// exists.
  Result<std::shared_ptr<capture::File>> open(os::Descriptor file);
  /// Writes all that has been sent so far.
  void flush();

 private:
  struct OpenFile {
    OpenFile(EventLoop& loop, std::unique_ptr<capture::File> opened)
        : file{std::move(opened)}, watch{loop, file->fd(), [this] { file->take_blocks(); }} {}
    OpenFile(const OpenFile&) = delete;
    OpenFile& operator=(const OpenFile&) = delete;
    ~OpenFile() { file->take_blocks(); }

    std::unique_ptr<capture::File> file;
    EventLoop::Watch watch;
  };

  EventLoop& loop_;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<OpenFile>> files_;
};

}  // namespace verbena
