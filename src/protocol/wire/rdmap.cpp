#include "protocol/wire/rdmap.hpp"

namespace verbena::wire::rdmap {
namespace {

constexpr std::uint8_t kTaggedBit = 0x80;
constexpr std::uint8_t kLastBit = 0x40;
constexpr unsigned kVersion = 1;

// Which parts a terminate message quotes.
constexpr std::uint16_t kHasLength = 0x8000, kHasDdpHeader = 0x4000, kHasReadRequest = 0x2000;

}  // namespace

tl::expected<Header, Cause> Header::parse(Bytes message) {
  if (message.size() < kTaggedSize) return tl::unexpected{Cause::stream_catastrophic_error};
  Reader in{message};
  const auto ddp = in.take<std::uint8_t>();
  const auto rdmap = in.take<std::uint8_t>();
  const bool is_tagged = (ddp & kTaggedBit) != 0;
  Header header{.opcode = static_cast<Opcode>(rdmap & 0xF),
                .is_last = (ddp & kLastBit) != 0,
                .stag = in.take<std::uint32_t>()};
  if ((ddp & 3U) != kVersion)
    return tl::unexpected{is_tagged ? Cause::tagged_bad_version : Cause::untagged_bad_version};
  if (rdmap >> 6 != kVersion) return tl::unexpected{Cause::bad_rdmap_version};
  if (header.opcode > Opcode::terminate || is_tagged != header.is_tagged())
    return tl::unexpected{Cause::unexpected_opcode};
  if (message.size() < header.size()) return tl::unexpected{Cause::stream_catastrophic_error};

  if (is_tagged) {
    header.offset = in.take<std::uint64_t>();
    return header;
  }
  if (in.take<std::uint32_t>() != header.queue()) return tl::unexpected{Cause::bad_queue};
  header.sequence_number = in.take<std::uint32_t>();
  header.offset = in.take<std::uint32_t>();
  return header;
}

void Header::encode(MutableBytes out) const {
  Writer writer{out};
  writer.put<std::uint8_t>(static_cast<std::uint8_t>((is_tagged() ? kTaggedBit : 0U) |
                                                     (is_last ? kLastBit : 0U) | kVersion));
  writer.put<std::uint8_t>(
      static_cast<std::uint8_t>(kVersion << 6 | static_cast<unsigned>(opcode)));
  writer.put<std::uint32_t>(stag);
  if (is_tagged()) return writer.put<std::uint64_t>(offset);
  writer.put<std::uint32_t>(queue());
  writer.put<std::uint32_t>(sequence_number);
  writer.put<std::uint32_t>(static_cast<std::uint32_t>(offset));
}

std::optional<ReadRequest> ReadRequest::parse(Bytes payload) {
  if (payload.size() != kSize) return std::nullopt;
  Reader in{payload};
  return ReadRequest{in.take<std::uint32_t>(), in.take<std::uint64_t>(), in.take<std::uint32_t>(),
                     in.take<std::uint32_t>(), in.take<std::uint64_t>()};
}

void ReadRequest::encode(MutableBytes out) const {
  Writer writer{out};
  writer.put<std::uint32_t>(sink_stag);
  writer.put<std::uint64_t>(sink_address);
  writer.put<std::uint32_t>(size);
  writer.put<std::uint32_t>(source_stag);
  writer.put<std::uint64_t>(source_address);
}

Terminate Terminate::parse(Bytes payload) {
  if (payload.size() < 4) return {};
  Reader in{payload};
  Terminate terminate{static_cast<Cause>(in.take<std::uint16_t>())};
  if ((in.take<std::uint16_t>() & kHasDdpHeader) == 0 || payload.size() < 6) return terminate;
  if (const auto header = Header::parse(payload.subspan(6)))
    terminate.offending_message = header->opcode;
  return terminate;
}

std::size_t Terminate::encode(Cause cause, Bytes offending_message, MutableBytes out) {
  const auto header = Header::parse(offending_message);
  const bool is_read =
      header && header->opcode == Opcode::read_request && offending_message.size() >= kMaxSize - 6;
  Writer writer{out};
  writer.put<std::uint16_t>(static_cast<std::uint16_t>(cause));
  writer.put<std::uint16_t>(!header ? 0
                                    : kHasLength | kHasDdpHeader | (is_read ? kHasReadRequest : 0));
  if (!header) return 4;
  const Bytes quoted = offending_message.first(header->size() + (is_read ? ReadRequest::kSize : 0));
  writer.put<std::uint16_t>(static_cast<std::uint16_t>(offending_message.size()));
  writer.put_bytes(quoted);
  return 6 + quoted.size();
}

}  // namespace verbena::wire::rdmap
