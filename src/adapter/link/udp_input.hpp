#pragma once

#include <list>

#include "adapter/link/udp_receiver.hpp"

namespace verbena {

/// The receiving half of the RoCEv2 link: the sockets of one process, and which of them to read.
class UdpInput {
 public:
  UdpInput(LinkListener& listener, os::Descriptor epoll)
      : epoll_{std::move(epoll)}, receiver_{listener} {}

  bool receives_for(const Gid& destination) const;
  Result<> add_socket(ReceivingSocket socket);
  void remove_sockets(const Gid& destination);

  /// Hands a batch to the listener. A caller that spins need not be `thorough`: then it mostly
  /// tries just the socket that was last busy, which saves a system call for each packet.
  void receive(const Clock& clock, bool thorough);
  /// Readable when something has arrived.
  int fd() const { return epoll_.get(); }

 private:
  os::Descriptor epoll_;
  std::list<ReceivingSocket> sockets_;
  const ReceivingSocket* last_busy_ = nullptr;
  unsigned rounds_ = 0;
  UdpReceiver receiver_;
};

}  // namespace verbena
