#include "adapter/link/udp_sender.hpp"

#include <netinet/udp.h>

#include "protocol/wire/network_header.hpp"

namespace verbena {
namespace {

constexpr std::uint32_t kMaxRunBytes = 65'000;
constexpr std::uint32_t kMaxRunDatagrams = 64;

/// The ancillary data that asks for a message to be cut into datagrams.
struct SegmentControl {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(std::uint16_t))> bytes;

  void attach(msghdr& message, std::uint16_t datagram_size) {
    message.msg_control = bytes.data();
    message.msg_controllen = bytes.size();
    cmsghdr* const control = CMSG_FIRSTHDR(&message);
    control->cmsg_len = CMSG_LEN(sizeof datagram_size);
    control->cmsg_level = SOL_UDP;
    control->cmsg_type = UDP_SEGMENT;
    std::memcpy(CMSG_DATA(control), &datagram_size, sizeof datagram_size);
  }
};

}  // namespace

bool UdpSender::can_extend(const Run& run, std::uint32_t size) const {
  return can_segment_ && size <= run.datagram_size &&
         run.bytes == std::uint32_t{run.datagrams} * run.datagram_size &&
         run.datagrams < kMaxRunDatagrams && run.bytes + size <= kMaxRunBytes;
}

void UdpSender::add(const UdpPath& path, const wire::OutPacket& packet) {
  const AddressVector& av = *packet.av;
  const std::uint32_t header_size = packet.header.traits().header_size;
  const std::uint32_t padding = wire::padding(packet.payload.size());
  const std::uint32_t size = header_size + packet.payload.size() + padding + wire::kIcrcSize;

  if (&path != path_ || !path.socket->is_marked_for(av)) {
    flush();
    path_ = &path;
    path.socket->mark_for(av);
  }
  if (runs_.empty() || !can_extend(runs_.back(), size)) {
    if (runs_.size() == kMaxRuns || used_ > kMaxRunBytes / 2) flush();
    runs_.push_back({.offset = used_, .datagram_size = static_cast<std::uint16_t>(size)});
  }
  Run& run = runs_.back();
  const MutableBytes datagram = buffer_.slice(used_, size);
  wire::encode(packet.header, packet.payload.size(), datagram);
  packet.payload.copy_to(datagram.subspan(header_size));
  std::ranges::fill(datagram.last(padding + wire::kIcrcSize), 0);
  // Segmentation numbers the datagrams of each message 0, 1, 2...
  wire::write_icrc(path.flow, run.datagrams++, datagram);
  if (packet.is_corrupt) datagram.back() ^= 1;
  run.bytes += size;
  used_ += size;
}

void UdpSender::flush() {
  std::span<const Run> rest = runs_;
  while (!rest.empty()) {
    const std::size_t sent = send(rest);
    if (sent == 0 && rest[0].datagrams > 1 && (errno == EIO || errno == EINVAL)) {
      can_segment_ = false;  // The device has no checksum offload, or the kernel no GSO for UDP.
      send_one_by_one(rest[0]);
    } else if (sent == 0) {
      report_loss(rest[0]);
    }
    rest = rest.subspan(std::max<std::size_t>(sent, 1));
  }
  runs_.clear();
  used_ = 0;
}

std::size_t UdpSender::send(std::span<const Run> runs) {
  std::array<mmsghdr, kMaxRuns> messages;
  std::array<iovec, kMaxRuns> data;
  std::array<SegmentControl, kMaxRuns> controls;
  os::SocketAddress destination = path_->destination;
  destination.set_flow_label(path_->socket->flow_label);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const Run& run = runs[i];
    data[i] = {&buffer_[run.offset], run.bytes};
    msghdr& message = messages[i].msg_hdr;
    message = {.msg_name = destination.get(),
               .msg_namelen = destination.size(),
               .msg_iov = &data[i],
               .msg_iovlen = 1};
    if (run.datagrams > 1) controls[i].attach(message, run.datagram_size);
  }
  const long sent =
      syscall(SYS_sendmmsg, path_->socket->fd.get(), messages.data(), runs.size(), MSG_DONTWAIT);
  return static_cast<std::size_t>(std::max(sent, 0L));
}

void UdpSender::send_one_by_one(const Run& run) {
  for (std::uint32_t done = 0; done < run.bytes; done += run.datagram_size) {
    Run single = run;
    single.offset += done;
    single.bytes = std::min<std::uint32_t>(run.datagram_size, run.bytes - done);
    single.datagrams = 1;
    wire::write_icrc(path_->flow, 0, buffer_.slice(single.offset, single.bytes));
    if (send({&single, 1}) == 0) report_loss(single);
  }
}

void UdpSender::report_loss(const Run& run) {
  // A full buffer, or a firewall's drop, is loss like any other.
  const int error = errno;
  const bool is_new_error = error != EAGAIN && error != ENOBUFS && error != EPERM &&
                            std::exchange(last_error_, error) != error;
  for (unsigned i = 0; i < run.datagrams; ++i) {
    listener_.on_drop(
        path_->flow.source, Counter::dropped_send_error,
        !is_new_error || i > 0
            ? ""
            : text("cannot send {} to {}: {}; check {}", counted(run.datagram_size, "byte"),
                   to_string(path_->flow.destination), os::describe_error(error),
                   error == EMSGSIZE ? "the path MTU, which is too large for the route"
                                     : "the interface and its routes"));
  }
}

}  // namespace verbena
