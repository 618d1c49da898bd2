#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace verbena {

using Bytes = std::span<const std::uint8_t>;
using MutableBytes = std::span<std::uint8_t>;

inline constexpr std::uint32_t KiB = 1U << 10;
inline constexpr std::uint32_t MiB = 1U << 20;

template <class T>
requires std::is_trivially_copyable_v<T>
auto bytes_of(T& object) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::uint8_t, std::uint8_t>;
  return std::span<Byte>{reinterpret_cast<Byte*>(&object), sizeof object};
}

/// Converts between host and network order, in either direction.
template <class Word>
constexpr Word big_endian(Word word) {
  if constexpr (sizeof(Word) == 1 || std::endian::native == std::endian::big) return word;
  if constexpr (sizeof(Word) == 2) return __builtin_bswap16(word);
  if constexpr (sizeof(Word) == 4) return __builtin_bswap32(word);
  if constexpr (sizeof(Word) == 8) return __builtin_bswap64(word);
}

/// memcpy, without the call for a few bytes.
inline void copy_bytes(Bytes from, std::uint8_t* to) {
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  if (from.size() - kWord > kWord) return void(std::copy(from.begin(), from.end(), to));
  std::memcpy(to, from.data(), kWord);
  std::memcpy(to + from.size() - kWord, from.last(kWord).data(), kWord);
}

/// Takes big-endian words off the front of bytes whose length the caller has checked.
class Reader {
 public:
  explicit Reader(Bytes bytes) : rest_{bytes} {}

  template <class Word>
  Word take() {
    Word word;
    std::memcpy(&word, take_bytes(sizeof word).data(), sizeof word);
    return big_endian(word);
  }
  Bytes take_bytes(std::size_t count) {
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

 private:
  Bytes rest_;
};

/// Fills a buffer, whose length the caller has checked, with big-endian words.
class Writer {
 public:
  explicit Writer(MutableBytes bytes) : rest_{bytes} {}

  template <class Word>
  void put(std::type_identity_t<Word> word) {
    word = big_endian(word);
    put_bytes({reinterpret_cast<const std::uint8_t*>(&word), sizeof word});
  }
  void put_bytes(Bytes bytes) {
    std::memcpy(rest_.data(), bytes.data(), bytes.size());
    rest_ = rest_.subspan(bytes.size());
  }

 private:
  MutableBytes rest_;
};

/// FNV-1a: a hash that is the same in every process and every release.
constexpr std::uint64_t stable_hash(const auto& bytes) {
  std::uint64_t hash = 0xCBF2'9CE4'8422'2325;
  for (const auto byte : bytes) hash = (hash ^ static_cast<std::uint8_t>(byte)) * 0x100'0000'01B3;
  return hash;
}

}  // namespace verbena
