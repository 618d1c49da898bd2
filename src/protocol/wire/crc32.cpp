#include "protocol/wire/crc32.hpp"

#include <libdeflate.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace verbena::wire {
namespace {

#ifdef __x86_64__
constexpr std::size_t kLanes = 4;
constexpr std::size_t kBlock = kLanes * sizeof(__m256i);

consteval long long x_power(std::size_t exponent) {
  std::uint32_t power = modular::kOne;
  while (exponent-- > 0) power = modular::times_x(power);
  return power;
}

/// Folds whole blocks into one that has the same CRC (Gopal et al., Intel, 2009). libdeflate does
/// so too, but Debian 12's takes 16 bytes at a time, at half the speed.
[[gnu::target("avx2,vpclmulqdq")]] std::uint32_t extend_by_folding(std::uint32_t crc,
                                                                   Bytes blocks) {
  constexpr long long kLow = x_power(8 * kBlock + 31);
  constexpr long long kHigh = x_power(8 * kBlock - 33);
  const __m256i fold_constants = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  const auto* next = reinterpret_cast<const __m256i*>(blocks.data());

  __m256i folded[kLanes];  // NOLINT(modernize-avoid-c-arrays): std::array loses the alignment.
#pragma GCC unroll kLanes
  for (__m256i& lane : folded) lane = _mm256_loadu_si256(next++);
  folded[0] ^= _mm256_set_epi64x(0, 0, 0, ~crc);
  for (std::size_t done = kBlock; done < blocks.size(); done += kBlock) {
#pragma GCC unroll kLanes
    for (__m256i& lane : folded) {
      lane = _mm256_clmulepi64_epi128(lane, fold_constants, 0x00) ^
             _mm256_clmulepi64_epi128(lane, fold_constants, 0x11) ^ _mm256_loadu_si256(next++);
    }
  }
  return libdeflate_crc32(~0U, folded, kBlock);
}
#endif

}  // namespace

std::uint32_t extend_crc32(std::uint32_t crc, Bytes bytes) {
#ifdef __x86_64__
  if (bytes.size() >= 4 * kBlock && static_cast<bool>(__builtin_cpu_supports("avx2")) &&
      static_cast<bool>(__builtin_cpu_supports("vpclmulqdq"))) {
    const std::size_t remainder = bytes.size() % kBlock;
    return extend_by_folding(libdeflate_crc32(crc, bytes.data(), remainder),
                             bytes.subspan(remainder));
  }
#endif
  return libdeflate_crc32(crc, bytes.data(), bytes.size());
}

}  // namespace verbena::wire
