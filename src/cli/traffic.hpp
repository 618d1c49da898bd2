#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "os/scratch_folder.hpp"

namespace verbena {

/// Counts the traffic of every process started from here while it lives.
class TrafficCount {
 public:
  static Result<std::unique_ptr<TrafficCount>> start();

  explicit TrafficCount(std::unique_ptr<os::ScratchFolder> folder);
  TrafficCount(const TrafficCount&) = delete;
  TrafficCount& operator=(const TrafficCount&) = delete;
  ~TrafficCount();

  /// Prints a summary, and returns whether any work request completed.
  bool report() const;
  /// Says how many errors --strict has found, and returns whether there were none.
  bool report_misuse() const;

 private:
  std::unique_ptr<os::ScratchFolder> folder_;
  std::optional<std::filesystem::path> outer_folder_;  ///< That of an enclosing run.
};

}  // namespace verbena
