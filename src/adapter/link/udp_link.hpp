#pragma once

#include <list>
#include <map>
#include <memory>

#include "adapter/link/udp_receiver.hpp"
#include "adapter/link/udp_sender.hpp"

namespace verbena {

/// The RoCEv2 link of one process. The engine's lock guards it.
class UdpLink {
 public:
  /// `loops_multicast`: our multicast must also reach this machine's members through the socket.
  UdpLink(LinkListener& listener, bool loops_multicast, os::Descriptor epoll);

  bool receives_for(const Gid& destination) const;
  Result<> add_socket(ReceivingSocket inlet);
  void remove_sockets(const Gid& destination);

  /// To the process with this slot at `destination`, or to a multicast group.
  Route& route(const LocalAddress& source, const Gid& destination, Slot slot);

  /// Sends one packet to an address that a stranger may have chosen, so it keeps no route to it.
  void send_once(const LocalAddress& source, const wire::OutPacket& packet);
  /// Closes the sockets of an address that no route uses.
  void forget(const LocalAddress& address);

  /// Hands a batch to the listener. A caller that spins need not be `thorough`: then it mostly
  /// tries just the socket that was last busy, which saves a system call for each packet.
  void receive(bool thorough);

  /// Readable when something has arrived.
  int fd() const { return epoll_.get(); }

 private:
  class UdpRoute;

  Result<SendingSocket*> socket_for(const LocalAddress& source, Slot slot);

  LinkListener& listener_;
  bool loops_multicast_;
  os::Descriptor epoll_;
  std::list<ReceivingSocket> inlets_;
  const ReceivingSocket* busy_inlet_ = nullptr;
  unsigned rounds_ = 0;
  std::uint64_t socket_bytes_ = 0;
  UdpReceiver receiver_;
  UdpSender sender_;
  /// A source port for each destination slot, so that GRO never merges two processes' packets.
  std::map<std::pair<LocalAddress, Slot>, SendingSocket> sockets_;
  std::map<std::tuple<LocalAddress, Gid, Slot>, std::unique_ptr<Route>> routes_;
};

}  // namespace verbena
