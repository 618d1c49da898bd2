#pragma once

#include <memory>
#include <unordered_set>

#include "lab/capture/pcapng.hpp"
#include "os/descriptor.hpp"

/// The daemon writes a capture, and processes send it their blocks. So a process that is killed in
/// the middle of one leaves no half of it in the file.
namespace verbena::capture {

/// Opens a capture for adding to.
Result<os::Descriptor> open_file(const std::string& path);
/// Empties it first, unless a running program is recording there too.
Result<> start_file(const std::string& path);

/// The daemon's end.
class File final : public faults::Recorder {
 public:
  static Result<std::unique_ptr<File>> create(os::Descriptor file);

  /// For a Feed. All processes share it, so their packets stay in order.
  int inlet() const { return inlet_.get(); }
  /// Readable when there are blocks to take_blocks().
  int fd() const { return outlet_.get(); }
  void take_blocks();

  void record(const faults::StoredPacket& stored) override;

 private:
  /// A packet that both ends have seen is written once.
  void write(Identity identity, Bytes block);

  os::Descriptor file_;
  os::Descriptor inlet_;
  os::Descriptor outlet_;
  std::unordered_set<std::uint64_t> recent_;
  std::unordered_set<std::uint64_t> less_recent_;
};

/// A process's end. It waits while the daemon is behind.
class Feed final : public faults::Recorder {
 public:
  explicit Feed(os::Descriptor inlet) : inlet_{std::move(inlet)} {}
  void record(const faults::StoredPacket& stored) override;

 private:
  os::Descriptor inlet_;
};

}  // namespace verbena::capture
