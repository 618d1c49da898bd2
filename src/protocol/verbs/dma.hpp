#pragma once

#include <functional>

#include "base/buffer.hpp"
#include "base/gather_list.hpp"
#include "protocol/verbs/key_table.hpp"

namespace verbena {

using Sges = std::span<const ibv_sge>;

/// Reaches memory that may not be mapped, and fails where a plain access would crash.
class CheckedAccess {
 public:
  virtual ~CheckedAccess() = default;
  virtual bool read(const std::uint8_t* from, MutableBytes to) = 0;
  /// Like read(), but it must work for mapped memory wherever the process runs.
  virtual bool read_again(const std::uint8_t* from, MutableBytes to) = 0;
  virtual bool write(Bytes from, std::uint8_t* to) = 0;
  virtual bool is_writable(std::uint64_t* word) = 0;
};

/// A worker's DMA engine. Every access to a program's memory goes through it, and it checks the
/// key each time, so nothing touches a region once its key is gone.
class Dma {
 public:
  Dma(KeyTable& table, CheckedAccess& checked) : keys{table}, checked_{checked} {}

  /// Finds `size` bytes of a message, from `offset` on. They stay valid until the next call.
  Result<> gather(Sges message, std::uint32_t offset, std::uint32_t size, const Accessor& accessor,
                  GatherList& out) {
    const std::uint8_t* const bytes = find_contiguous(message, offset, size, accessor);
    if (bytes == nullptr) return gather_pieces(message, offset, size, accessor, out);
    out.append({bytes, size});
    return {};
  }

  /// The same for bytes that were sent before. A program may have freed those since, and kept
  /// their region for later, as registration caches do. That is no mistake, and must not crash it.
  bool gather_again(const ibv_sge& source, std::uint32_t offset, std::uint32_t size,
                    const Accessor& accessor, GatherList& out);

  /// Stores part of a message. Its last bytes become visible last, since programs poll on them.
  Result<> scatter(Sges message, std::uint32_t offset, Bytes bytes, const Accessor& accessor) {
    std::uint8_t* const to = find_contiguous(message, offset, bytes.size(), accessor);
    if (to == nullptr) return scatter_pieces(message, offset, bytes, accessor);
    store_tail_last(bytes, to);
    return {};
  }

  /// The common case: the bytes lie in the first buffer, in a region that is mapped. Otherwise
  /// null.
  std::uint8_t* find_contiguous(Sges message, std::uint32_t offset, std::size_t size,
                                const Accessor& accessor) const {
    if (message.empty() || offset + size > message[0].length) return nullptr;
    const Region* const region = keys.find_region(
        message[0], accessor, accessor.needs == 0 ? recent_source_ : recent_target_);
    return region != nullptr && region->backing == Backing::mapped
               ? region->memory_at(message[0].addr) + offset
               : nullptr;
  }
  /// Stores a whole message in that case, and otherwise does nothing.
  bool try_scatter(Sges message, Bytes bytes, const Accessor& accessor) const {
    std::uint8_t* const to = find_contiguous(message, 0, bytes.size(), accessor);
    if (to != nullptr) store_tail_last(bytes, to);
    return to != nullptr || bytes.empty();
  }

  /// The aligned word that an atomic operation works on.
  Result<std::uint64_t*> word(std::uint64_t address, std::uint32_t key, const Accessor& accessor);

  KeyTable& keys;
  /// If set, it hears of checked memory that has been unmapped.
  std::function<void(std::uintptr_t address)> on_unmapped;

 private:
  /// memcpy may store in any order, and a byte twice. The tail is stored once, after the rest.
  static void store_tail_last(Bytes from, std::uint8_t* to) {
    constexpr std::size_t kWord = sizeof(std::uint64_t);
    if (from.size() < kWord) {
      for (const std::uint8_t byte : from)
        std::atomic_ref{*to++}.store(byte, std::memory_order_release);
      return;
    }
    const std::size_t body = from.size() - kWord;
    if (body > 0) std::memcpy(to, from.data(), body);
    std::atomic_thread_fence(std::memory_order_release);
    std::memcpy(to + body, &from[body], kWord);
  }

  [[gnu::noinline]] Result<> gather_pieces(Sges message, std::uint32_t offset, std::uint32_t size,
                                           const Accessor& accessor, GatherList& out);
  [[gnu::noinline]] Result<> scatter_pieces(Sges message, std::uint32_t offset, Bytes bytes,
                                            const Accessor& accessor);
  template <class Visit>
  Result<> for_each_extent(Sges message, std::uint32_t offset, std::uint32_t size,
                           const Accessor& accessor, Visit visit);

  tl::unexpected<Error> not_mapped(Extent extent) const;

  mutable KeyTable::Recent recent_source_;
  mutable KeyTable::Recent recent_target_;
  CheckedAccess& checked_;
  Buffer<std::uint8_t> bounce_{GatherList::kMaxSize};  ///< For what cannot be pointed at.
};

}  // namespace verbena
