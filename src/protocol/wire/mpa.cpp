#include "protocol/wire/mpa.hpp"

#include <endian.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "protocol/wire/crc32c.hpp"

namespace verbena::wire::mpa {
namespace {

constexpr std::string_view kRequestKey = "MPA ID Req Frame";
constexpr std::string_view kReplyKey = "MPA ID Rep Frame";
constexpr std::uint8_t kMarkersFlag = 0x80, kCrcFlag = 0x40, kRejectFlag = 0x20,
                       kEnhancedFlag = 0x10;
constexpr std::uint16_t kHighFlag = 0x8000, kLowFlag = 0x4000, kDepthMask = 0x3FFF;

constexpr std::size_t kLengthSize = 2;
constexpr std::size_t kMarkerSize = 4;
constexpr std::size_t kCrcSize = 4;

constexpr std::size_t unmarked_size_of(std::size_t message_size) {
  return (kLengthSize + message_size + 3) / 4 * 4 + kCrcSize;
}

}  // namespace

std::size_t StartupFrame::size_from(Bytes start) {
  return kFixedSize + (start.size() < kFixedSize
                           ? 0
                           : Reader{start.subspan(kFixedSize - 2)}.take<std::uint16_t>());
}

std::optional<StartupFrame> StartupFrame::parse(Bytes frame) {
  if (frame.size() != size_from(frame) || frame.size() > kMaxSize) return std::nullopt;
  Reader in{frame};
  const Bytes key = in.take_bytes(kRequestKey.size());
  const auto flags = in.take<std::uint8_t>();
  StartupFrame startup{.is_reply = std::ranges::equal(key, kReplyKey),
                       .wants_markers = (flags & kMarkersFlag) != 0,
                       .wants_crc = (flags & kCrcFlag) != 0,
                       .is_rejection = (flags & kRejectFlag) != 0,
                       .revision = in.take<std::uint8_t>()};
  if (!startup.is_reply && !std::ranges::equal(key, kRequestKey)) return std::nullopt;
  if (startup.revision != 1 && startup.revision != 2) return std::nullopt;

  Bytes data = frame.subspan(kFixedSize);
  if (startup.revision == 2 && (flags & kEnhancedFlag) != 0) {
    if (data.size() < 4) return std::nullopt;
    Reader words{std::exchange(data, data.subspan(4))};
    const auto inbound = words.take<std::uint16_t>();
    const auto outbound = words.take<std::uint16_t>();
    startup.enhanced = {
        .inbound_reads = static_cast<std::uint16_t>(inbound & kDepthMask),
        .outbound_reads = static_cast<std::uint16_t>(outbound & kDepthMask),
        .is_peer_to_peer = (inbound & kHighFlag) != 0,
        .rtr = static_cast<std::uint8_t>(((inbound & kLowFlag) != 0 ? kRtrSend : 0) |
                                         ((outbound & kHighFlag) != 0 ? kRtrWrite : 0) |
                                         ((outbound & kLowFlag) != 0 ? kRtrRead : 0))};
  }
  startup.private_data.assign(data.begin(), data.end());
  return startup;
}

std::vector<std::uint8_t> StartupFrame::encode() const {
  const std::size_t data_size = (enhanced ? 4 : 0) + private_data.size();
  std::vector<std::uint8_t> frame(kFixedSize + data_size);
  const auto flag_if = [](bool is_set, unsigned flag) { return is_set ? flag : 0; };
  std::ranges::copy(is_reply ? kReplyKey : kRequestKey, frame.begin());
  Writer out{MutableBytes{frame}.subspan(kRequestKey.size())};
  out.put<std::uint8_t>(static_cast<std::uint8_t>(
      flag_if(wants_markers, kMarkersFlag) | flag_if(wants_crc, kCrcFlag) |
      flag_if(is_rejection, kRejectFlag) | flag_if(enhanced.has_value(), kEnhancedFlag)));
  out.put<std::uint8_t>(revision);
  out.put<std::uint16_t>(static_cast<std::uint16_t>(data_size));
  if (enhanced) {
    out.put<std::uint16_t>(static_cast<std::uint16_t>(
        enhanced->inbound_reads | flag_if(enhanced->is_peer_to_peer, kHighFlag) |
        flag_if((enhanced->rtr & kRtrSend) != 0, kLowFlag)));
    out.put<std::uint16_t>(static_cast<std::uint16_t>(
        enhanced->outbound_reads | flag_if((enhanced->rtr & kRtrWrite) != 0, kHighFlag) |
        flag_if((enhanced->rtr & kRtrRead) != 0, kLowFlag)));
  }
  std::ranges::copy(private_data, frame.end() - std::ssize(private_data));
  return frame;
}

std::size_t Framing::max_message(std::size_t segment_size) const {
  const std::size_t size = std::min<std::size_t>(segment_size, UINT16_MAX) / 4 * 4;
  return size - kLengthSize - kCrcSize -
         (has_markers_ ? kMarkerSize * (size / kMarkerSpacing + 1) : 0);
}

/// A marker that falls between two frames belongs to the second.
std::size_t Framing::markers_in(std::size_t unmarked_size) const {
  return unmarked_size <= first_marker()
             ? 0
             : (unmarked_size - first_marker() - 1) / (kMarkerSpacing - kMarkerSize) + 1;
}

bool Framing::ends_at_marker(std::size_t message_size) const {
  const std::size_t unmarked_size = unmarked_size_of(message_size);
  const std::size_t markers = markers_in(unmarked_size);
  return markers > 0 &&
         unmarked_size + markers * kMarkerSize == first_marker() + markers * kMarkerSpacing;
}

/// A marker points back to its frame's length field, which a leading marker comes before.
std::uint16_t Framing::fpdu_pointer(std::size_t marker_at) const {
  return static_cast<std::uint16_t>(first_marker() == 0 && marker_at != 0 ? marker_at - kMarkerSize
                                                                          : marker_at);
}

std::size_t Framing::frame(MutableBytes buffer, std::size_t message_size) {
  const std::size_t unmarked_size = unmarked_size_of(message_size);
  Writer{buffer}.put<std::uint16_t>(static_cast<std::uint16_t>(message_size));
  std::ranges::fill(buffer.first(unmarked_size).subspan(kLengthSize + message_size), 0);

  const std::size_t markers = markers_in(unmarked_size);
  for (std::size_t nth = markers, end = unmarked_size; nth > 0; --nth) {
    const std::size_t at = first_marker() + (nth - 1) * kMarkerSpacing;
    const std::size_t from = at - (nth - 1) * kMarkerSize;
    std::memmove(&buffer[at + kMarkerSize], &buffer[from], std::exchange(end, from) - from);
    Writer{buffer.subspan(at)}.put<std::uint32_t>(fpdu_pointer(at));
  }
  const std::size_t size = unmarked_size + markers * kMarkerSize;
  if (has_crc_) {
    const std::uint32_t crc = htole32(crc32c(buffer.first(size - kCrcSize)));
    std::memcpy(&buffer[size - kCrcSize], &crc, kCrcSize);
  }
  position_ += size;
  return size;
}

tl::expected<Framing::Frame, Framing::Error> Framing::open(MutableBytes stream) {
  const std::size_t length_at = first_marker() == 0 ? kMarkerSize : 0;
  if (stream.size() < length_at + kLengthSize) return tl::unexpected{Error::incomplete};
  const std::size_t message_size = Reader{stream.subspan(length_at)}.take<std::uint16_t>();
  const std::size_t markers = markers_in(unmarked_size_of(message_size));
  const std::size_t size = unmarked_size_of(message_size) + markers * kMarkerSize;
  if (stream.size() < size) return tl::unexpected{Error::incomplete};

  std::uint32_t crc = 0;
  std::memcpy(&crc, &stream[size - kCrcSize], kCrcSize);
  if (has_crc_ && le32toh(crc) != crc32c(stream.first(size - kCrcSize)))
    return tl::unexpected{Error::bad_crc};
  for (std::size_t nth = 0; nth < markers; ++nth) {
    const std::size_t at = first_marker() + nth * kMarkerSpacing;
    if ((Reader{stream.subspan(at + 2)}.take<std::uint16_t>() ^ fpdu_pointer(at)) > 3)
      return tl::unexpected{Error::bad_marker};
    std::memmove(&stream[at - nth * kMarkerSize], &stream[at + kMarkerSize],
                 std::min(kMarkerSpacing, size - at) - kMarkerSize);
  }
  position_ += size;
  return Frame{stream.subspan(kLengthSize, message_size), size};
}

}  // namespace verbena::wire::mpa
