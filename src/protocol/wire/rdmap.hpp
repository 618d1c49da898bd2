#pragma once

#include <tl/expected.hpp>

#include <optional>

#include "base/bytes.hpp"

/// iWARP's messages: RDMAP (RFC 5040) over Direct Data Placement (RFC 5041), in one header.
namespace verbena::wire::rdmap {

enum class Opcode : std::uint8_t {
  write,
  read_request,
  read_response,
  send,
  send_invalidate,
  send_solicited,
  send_solicited_invalidate,
  terminate,
};

/// Untagged messages go to one of three queues, each with its own sequence numbers.
enum Queue : std::uint8_t { kSends, kReadRequests, kTerminates, kQueues };

/// Why a stream is terminated: the layer, the type of error and its code, as they are sent.
enum class Cause : std::uint16_t {
  local_catastrophic_error = 0x0000,
  invalid_stag = 0x0100,
  out_of_bounds = 0x0101,
  no_access = 0x0102,
  foreign_stag = 0x0103,
  cannot_invalidate = 0x0109,
  bad_rdmap_version = 0x0205,
  unexpected_opcode = 0x0206,
  stream_catastrophic_error = 0x0207,
  tagged_invalid_stag = 0x1100,
  tagged_out_of_bounds = 0x1101,
  tagged_foreign_stag = 0x1102,
  tagged_bad_version = 0x1104,
  bad_queue = 0x1201,
  no_buffer = 0x1202,
  bad_sequence_number = 0x1203,
  bad_offset = 0x1204,
  too_long = 0x1205,
  untagged_bad_version = 0x1206,
  bad_crc = 0x2002,
  bad_marker = 0x2003,
};

constexpr bool is_protection_error(Cause cause) {
  const unsigned type = static_cast<unsigned>(cause) >> 8;
  return type == 0x01 || (type == 0x11 && cause != Cause::tagged_bad_version);
}

struct Header {
  static constexpr std::size_t kTaggedSize = 14;
  static constexpr std::size_t kUntaggedSize = 18;

  Opcode opcode{};
  bool is_last = true;
  std::uint32_t stag = 0;    ///< Where a tagged payload goes, or the one to invalidate.
  std::uint64_t offset = 0;  ///< An address if tagged; otherwise within the message.
  std::uint32_t sequence_number = 0;

  bool is_tagged() const { return opcode == Opcode::write || opcode == Opcode::read_response; }
  std::size_t size() const { return is_tagged() ? kTaggedSize : kUntaggedSize; }
  Queue queue() const {
    return opcode == Opcode::read_request ? kReadRequests
           : opcode == Opcode::terminate  ? kTerminates
                                          : kSends;
  }
  bool invalidates() const {
    return opcode == Opcode::send_invalidate || opcode == Opcode::send_solicited_invalidate;
  }
  bool is_solicited() const {
    return opcode == Opcode::send_solicited || opcode == Opcode::send_solicited_invalidate;
  }

  static tl::expected<Header, Cause> parse(Bytes message);
  void encode(MutableBytes out) const;
};

/// The payload of a read request.
struct ReadRequest {
  static constexpr std::size_t kSize = 28;

  std::uint32_t sink_stag = 0;
  std::uint64_t sink_address = 0;
  std::uint32_t size = 0;
  std::uint32_t source_stag = 0;
  std::uint64_t source_address = 0;

  static std::optional<ReadRequest> parse(Bytes payload);
  void encode(MutableBytes out) const;
};

/// The payload of a Terminate message, which quotes the headers of the offending message.
struct Terminate {
  static constexpr std::size_t kMaxSize = 6 + Header::kUntaggedSize + ReadRequest::kSize;

  Cause cause{};
  std::optional<Opcode> offending_message;

  static Terminate parse(Bytes payload);
  /// `offending_message` may be empty. Returns the size.
  static std::size_t encode(Cause cause, Bytes offending_message, MutableBytes out);
};

}  // namespace verbena::wire::rdmap
