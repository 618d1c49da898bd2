#pragma once

#include <vector>

#include "base/result.hpp"
#include "lab/trace/packet.hpp"

namespace verbena::trace {

/// The RoCEv2 packets of a pcap or pcapng file.
struct Capture {
  std::string name;                   ///< Already printable.
  std::vector<Packet> packets;        ///< In order of time. Never empty.
  Duration length{};                  ///< From the first of them to the file's last frame.
  std::vector<std::string> warnings;  ///< A sentence for each part of the file that is not shown.
};

Result<Capture> read_capture(const std::string& path);

/// Whether the path names a file that starts as a capture does.
bool is_capture(const std::string& path);

}  // namespace verbena::trace
