#include "protocol/wire/mad.hpp"

namespace verbena::wire {
namespace {

/// Base version 1, class 7 (communication management), class version 2, method 3 (send).
constexpr std::uint32_t kCmSend = 0x01'07'02'03;

constexpr Field kSignature{0, 0, 32};
constexpr Field kTransaction{8, 0, 64};
constexpr Field kAttribute{16, 0, 16};

}  // namespace

Mad::Mad(Kind kind, std::uint64_t transaction) {
  write(0, kSignature, kCmSend).write(0, kAttribute, static_cast<std::uint16_t>(kind));
  set_transaction(transaction);
}

std::optional<Mad> Mad::parse(Bytes bytes) {
  if (bytes.size() != kSize) return std::nullopt;
  Mad mad{Kind::request};
  std::ranges::copy(bytes, mad.bytes_.begin());
  if (mad.read(0, kSignature) != kCmSend || mad.kind() < Kind::request ||
      mad.kind() > Kind::lookup_reply) {
    return std::nullopt;
  }
  return mad;
}

Mad::Kind Mad::kind() const { return static_cast<Kind>(read(0, kAttribute)); }
std::uint64_t Mad::transaction() const { return read(0, kTransaction); }
Mad& Mad::set_transaction(std::uint64_t transaction) { return write(0, kTransaction, transaction); }

Mad& Mad::set(Area area, Bytes value) {
  std::ranges::copy(value,
                    MutableBytes{bytes_}.subspan(kHeaderSize + area.byte, area.size).begin());
  return *this;
}

std::uint64_t Mad::read(unsigned base, Field field) const {
  std::uint64_t value = 0;
  for (unsigned bit = 8 * (base + field.byte) + field.bit, left = field.width; left > 0;
       ++bit, --left) {
    value = value << 1 | (bytes_[bit / 8] >> (7 - bit % 8) & 1U);
  }
  return value;
}

Mad& Mad::write(unsigned base, Field field, std::uint64_t value) {
  for (unsigned bit = 8 * (base + field.byte) + field.bit, left = field.width; left > 0;
       ++bit, --left) {
    const unsigned mask = 0x80U >> bit % 8;
    std::uint8_t& byte = bytes_[bit / 8];
    byte = static_cast<std::uint8_t>((value >> (left - 1) & 1) != 0 ? byte | mask : byte & ~mask);
  }
  return *this;
}

}  // namespace verbena::wire
