#pragma once

#include <sys/socket.h>

#include <vector>

#include "adapter/link/udp_sockets.hpp"
#include "base/buffer.hpp"
#include "protocol/transport/route.hpp"
#include "protocol/wire/icrc.hpp"

namespace verbena {

/// Where a batch of packets goes from and to.
struct UdpPath {
  SendingSocket* socket;
  wire::Flow flow;
  os::SocketAddress destination;
};

/// Turns packets into RoCEv2 datagrams and sends them in as few system calls as it can: runs of
/// one size as GSO messages, and the messages with one sendmmsg.
class UdpSender {
 public:
  explicit UdpSender(LinkListener& listener) : listener_{listener} { runs_.reserve(kMaxRuns); }

  /// `path` must last until the next flush().
  void add(const UdpPath& path, const wire::OutPacket& packet);
  void flush();

 private:
  static constexpr std::size_t kMaxRuns = 32;

  /// Datagrams of one size, of which the last may be shorter.
  struct Run {
    std::uint32_t offset;
    std::uint32_t bytes;
    std::uint16_t datagram_size;
    std::uint16_t datagrams;
  };

  bool can_extend(const Run& run, std::uint32_t size) const;
  /// Returns how many were sent; errno says why the next was not.
  std::size_t send(std::span<const Run> runs);
  void send_one_by_one(const Run& run);
  void report_loss(const Run& run);

  LinkListener& listener_;
  const UdpPath* path_ = nullptr;
  Buffer<std::uint8_t> buffer_{128 * KiB};
  std::uint32_t used_ = 0;
  std::vector<Run> runs_;
  bool can_segment_ = true;
  int last_error_ = 0;
};

}  // namespace verbena
