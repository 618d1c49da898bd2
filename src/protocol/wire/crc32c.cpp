#include "protocol/wire/crc32c.hpp"

#include <array>

namespace verbena::wire {
namespace {

constexpr auto kTable = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; std::uint32_t & crc : table) {
    crc = byte++;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (-(crc & 1) & 0x82F6'3B78);
  }
  return table;
}();

std::uint32_t extend_by_table(std::uint32_t crc, Bytes bytes) {
  for (const std::uint8_t byte : bytes) crc = crc >> 8 ^ kTable[(crc ^ byte) & 0xFF];
  return crc;
}

#ifdef __x86_64__
[[gnu::target("sse4.2")]] std::uint32_t crc32c_by_instruction(Bytes bytes) {
  std::uint64_t crc = ~0U;
  for (std::uint64_t word = 0; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  return ~extend_by_table(static_cast<std::uint32_t>(crc), bytes);
}
#endif

}  // namespace

std::uint32_t crc32c_by_table(Bytes bytes) { return ~extend_by_table(~0U, bytes); }

std::uint32_t crc32c(Bytes bytes) {
#ifdef __x86_64__
  if (static_cast<bool>(__builtin_cpu_supports("sse4.2"))) return crc32c_by_instruction(bytes);
#endif
  return crc32c_by_table(bytes);
}

}  // namespace verbena::wire
