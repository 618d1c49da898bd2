#pragma once

#include <array>
#include <optional>

#include "base/gid.hpp"
#include "protocol/wire/packet.hpp"

/// The management datagrams of InfiniBand's connection manager, which RoCE uses too.
namespace verbena::wire {

inline constexpr Qpn kManagementQpn = 1;
inline constexpr std::uint32_t kManagementQkey = 0x8001'0000;
inline constexpr std::uint16_t kDefaultPkey = 0xFFFF;

/// What heads the packet that carries one.
constexpr Header management_header(Psn psn) {
  return {.opcode = opcode(Service::ud, Operation::send),
          .migrated = true,
          .pkey = kDefaultPkey,
          .destination = kManagementQpn,
          .psn = psn,
          .qkey = kManagementQkey,
          .source = kManagementQpn};
}

/// A big-endian number in a message, placed as the specification's tables place it.
struct Field {
  std::uint16_t byte;
  std::uint8_t bit;
  std::uint8_t width;
};

/// A run of bytes in a message.
struct Area {
  std::uint16_t byte;
  std::uint16_t size;
};

class Mad {
 public:
  static constexpr std::size_t kSize = 256;

  enum class Kind : std::uint16_t {
    request = 0x10,
    receipt,
    reject,
    reply,
    ready,
    disconnect_request,
    disconnect_reply,
    lookup_request,
    lookup_reply,
  };

  explicit Mad(Kind kind, std::uint64_t transaction = 0);
  /// Empty unless it is a connection manager's message of a kind that we know.
  static std::optional<Mad> parse(Bytes bytes);

  Kind kind() const;
  std::uint64_t transaction() const;
  Mad& set_transaction(std::uint64_t transaction);
  Bytes bytes() const { return bytes_; }

  // Fields and areas count from the end of the common header.
  template <class Number = std::uint32_t>
  Number get(Field field) const {
    return static_cast<Number>(read(kHeaderSize, field));
  }
  Bytes get(Area area) const { return bytes().subspan(kHeaderSize + area.byte, area.size); }
  Mad& set(Field field, std::uint64_t value) { return write(kHeaderSize, field, value); }
  /// `value` must fit. The rest of the area stays zero.
  Mad& set(Area area, Bytes value);

 private:
  static constexpr unsigned kHeaderSize = 24;

  std::uint64_t read(unsigned base, Field field) const;
  Mad& write(unsigned base, Field field, std::uint64_t value);

  std::array<std::uint8_t, kSize> bytes_{};
};

// Every message starts with its sender's ID for the exchange, and most go on with the receiver's.
inline constexpr Field kSenderId{0, 0, 32};
inline constexpr Field kReceiverId{4, 0, 32};

/// REQ
namespace request {
inline constexpr Field kServiceId{8, 0, 64};
inline constexpr Field kGuid{16, 0, 64};
inline constexpr Field kQpn{32, 0, 24};
inline constexpr Field kResponderResources{35, 0, 8};
inline constexpr Field kInitiatorDepth{39, 0, 8};
inline constexpr Field kRemoteCmTimeout{43, 0, 5};
inline constexpr Field kTransport{43, 5, 2};
inline constexpr Field kFlowControl{43, 7, 1};
inline constexpr Field kStartingPsn{44, 0, 24};
inline constexpr Field kLocalCmTimeout{47, 0, 5};
inline constexpr Field kRetryCount{47, 5, 3};
inline constexpr Field kPkey{48, 0, 16};
inline constexpr Field kPathMtu{50, 0, 4};
inline constexpr Field kRnrRetryCount{50, 5, 3};
inline constexpr Field kMaxCmRetries{51, 0, 4};
inline constexpr Field kSrq{51, 4, 1};
inline constexpr Field kExtendedTransport{51, 5, 3};
inline constexpr Field kSenderLid{52, 0, 16};
inline constexpr Field kReceiverLid{54, 0, 16};
inline constexpr Area kSenderGid{56, 16};
inline constexpr Area kReceiverGid{72, 16};
inline constexpr Field kFlowLabel{88, 0, 20};
inline constexpr Field kTrafficClass{92, 0, 8};
inline constexpr Field kHopLimit{93, 0, 8};
inline constexpr Field kAckTimeout{95, 0, 5};
inline constexpr Area kPrivateData{140, 92};
}  // namespace request

/// MRA: "I have your message; my program is slow."
namespace receipt {
inline constexpr Field kAbout{8, 0, 2};
inline constexpr Field kServiceTimeout{9, 0, 5};
}  // namespace receipt

/// Which message a receipt or a rejection is about.
enum class About : std::uint8_t { request, reply, other };

/// REJ
namespace reject {
inline constexpr Field kAbout{8, 0, 2};
inline constexpr Field kInfoSize{9, 0, 7};
inline constexpr Field kReason{10, 0, 16};
inline constexpr Field kGuidInfo{12, 0, 64};
inline constexpr Area kPrivateData{84, 148};

enum Reason : std::uint16_t {
  kTimeout = 4,
  kInvalidCommId = 6,
  kInvalidServiceId = 8,
  kInvalidTransport = 9,
  kInvalidMtu = 26,
  kConsumer = 28,
  kVendorOption = 35,
};
}  // namespace reject

/// REP
namespace reply {
inline constexpr Field kQpn{12, 0, 24};
inline constexpr Field kXrcQpn{16, 0, 24};
inline constexpr Field kStartingPsn{20, 0, 24};
inline constexpr Field kResponderResources{24, 0, 8};
inline constexpr Field kInitiatorDepth{25, 0, 8};
inline constexpr Field kFlowControl{26, 7, 1};
inline constexpr Field kRnrRetryCount{27, 0, 3};
inline constexpr Field kSrq{27, 3, 1};
inline constexpr Field kGuid{28, 0, 64};
inline constexpr Area kPrivateData{36, 196};
}  // namespace reply

/// DREQ
namespace disconnect_request {
inline constexpr Field kReceiverQpn{8, 0, 24};
}  // namespace disconnect_request

/// SIDR_REQ: which UD QP offers this service?
namespace lookup_request {
inline constexpr Field kPkey{4, 0, 16};
inline constexpr Field kServiceId{8, 0, 64};
inline constexpr Area kPrivateData{16, 216};
}  // namespace lookup_request

/// SIDR_REP. It starts with the ID of the request, not with one of its own.
namespace lookup_reply {
inline constexpr Field kRequestId{0, 0, 32};
inline constexpr Field kStatus{4, 0, 8};
inline constexpr Field kQpn{8, 0, 24};
inline constexpr Field kServiceId{12, 0, 64};
inline constexpr Field kQkey{20, 0, 32};
inline constexpr Area kPrivateData{96, 136};

enum Status : std::uint8_t { kFound, kUnsupported, kRejected };
}  // namespace lookup_reply

}  // namespace verbena::wire
