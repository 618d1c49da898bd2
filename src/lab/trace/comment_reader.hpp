#pragma once

#include <pcap/pcap.h>

#include <string>

#include "base/bytes.hpp"

namespace verbena::trace {

/// The comments of a pcapng file, which libpcap passes over. It reads one block at a time, so a
/// packet's block ends at the file's position, and a block ends with its own length.
class CommentReader {
 public:
  explicit CommentReader(pcap_t* capture);

  /// Whether the file may have comments that cannot be read, because it is a pipe.
  bool is_unseekable() const { return is_pcapng_ && position_ < 0; }

  /// The comments of the packet that libpcap has just returned. Call it for every packet.
  std::string take(std::uint32_t captured_size);

 private:
  template <class Word>
  Word load(Bytes bytes) const;
  std::string comments_in(Bytes options) const;

  FILE* file_;
  bool is_pcapng_;
  bool is_swapped_;
  off_t position_;  ///< Where the last packet's block ended.
};

}  // namespace verbena::trace
