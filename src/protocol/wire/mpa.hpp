#pragma once

#include <tl/expected.hpp>

#include <optional>
#include <vector>

#include "base/bytes.hpp"

/// Marker PDU Aligned framing (RFC 5044 and 6581): how iWARP finds its messages in a TCP stream.
namespace verbena::wire::mpa {

/// The kinds of empty message with which an initiator may say that it is ready to receive.
enum Ready : std::uint8_t { kNone = 0, kBySend = 1, kByWrite = 2, kByRead = 4 };

/// The frame with which each end opens the stream.
struct Greeting {
  static constexpr std::size_t kFixedSize = 20;
  static constexpr std::size_t kMaxSize = kFixedSize + 512;

  /// What revision 2 adds.
  struct Depths {
    std::uint16_t inbound_reads = 0;
    std::uint16_t outbound_reads = 0;
    bool is_peer_to_peer = false;
    std::uint8_t ready = kNone;
  };

  bool is_reply = false;
  bool wants_markers = false;
  bool wants_crc = false;
  bool is_rejection = false;
  std::uint8_t revision = 2;
  std::optional<Depths> depths;
  std::vector<std::uint8_t> private_data;

  /// How long the frame that starts with these bytes is, as far as they tell.
  static std::size_t size_from(Bytes start);
  static std::optional<Greeting> parse(Bytes frame);
  std::vector<std::uint8_t> encode() const;
};

/// What the two greetings come to, for one end.
struct Agreement {
  bool is_initiator = false;
  bool has_crc = false;
  bool sends_markers = false;
  bool receives_markers = false;
  std::uint8_t ready = kNone;
  std::uint8_t inbound_reads = 0;
  std::uint8_t outbound_reads = 0;
};

/// One direction of a stream. It knows where it is, since markers fall every 512 bytes.
class Framing {
 public:
  /// The most that a frame can take up: a 16-bit length, padding, markers and the CRC.
  static constexpr std::size_t kMaxFrame = 65 * KiB;

  enum class Error : std::uint8_t { incomplete, bad_crc, bad_marker };
  struct Frame {
    Bytes message;
    std::size_t size;  ///< In the stream.
  };

  Framing(bool has_crc, bool has_markers) : has_crc_{has_crc}, has_markers_{has_markers} {}

  bool has_markers() const { return has_markers_; }
  /// The longest message whose frame fits in a TCP segment of this size.
  std::size_t max_message(std::size_t segment_size) const;

  /// Whether the next frame, with this message, would hold a marker and end right before another.
  bool ends_at_marker(std::size_t message_size) const;

  /// Where to write a message, in room for a frame.
  static MutableBytes message_in(MutableBytes room) { return room.subspan(2); }
  /// Makes a frame around the message that has been written, and returns its size.
  std::size_t seal(MutableBytes room, std::size_t message_size);

  /// Takes the frame at the front of `stream`, squeezing its markers out in place. If the stream
  /// ends before the frame does, nothing changes, so it can be cut at any byte.
  tl::expected<Frame, Error> open(MutableBytes stream);

 private:
  /// Bytes from the start of the next frame to its first marker.
  std::size_t first_marker() const { return has_markers_ ? -position_ % kMarkerSpacing : SIZE_MAX; }
  std::size_t markers_in(std::size_t plain_size) const;
  std::uint16_t pointer_of(std::size_t marker_at) const;

  static constexpr std::size_t kMarkerSpacing = 512;

  bool has_crc_;
  bool has_markers_;
  std::size_t position_ = 0;
};

}  // namespace verbena::wire::mpa
