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

/// The adapter's DMA engine. Every access to a program's memory goes through it, and it checks the
/// key each time, so nothing touches a region once its key is gone.
class Dma {
 public:
  Dma(std::uint32_t key_seed, CheckedAccess& checked) : keys{key_seed}, checked_{checked} {}

  /// Finds `size` bytes of a message, from `offset` on. They stay valid until the next call.
  Result<> gather(Sges message, std::uint32_t offset, std::uint32_t size, const Accessor& accessor,
                  GatherList& out);

  /// The same for bytes that were sent before. A program may have freed those since, and kept
  /// their region for later, as registration caches do. That is no mistake, and must not crash it.
  bool gather_again(const ibv_sge& source, std::uint32_t offset, std::uint32_t size,
                    const Accessor& accessor, GatherList& out);

  /// Stores part of a message. Its last bytes become visible last, since programs poll on them.
  Result<> scatter(Sges message, std::uint32_t offset, Bytes bytes, const Accessor& accessor);

  /// The aligned word that an atomic operation works on.
  Result<std::uint64_t*> word(std::uint64_t address, std::uint32_t key, const Accessor& accessor);

  KeyTable keys;
  /// If set, it hears of checked memory that has been unmapped.
  std::function<void(std::uintptr_t address)> on_unmapped;

 private:
  template <class Visit>
  Result<> for_each_extent(Sges message, std::uint32_t offset, std::uint32_t size,
                           const Accessor& accessor, Visit visit);

  tl::unexpected<Error> not_mapped(Extent extent) const;

  CheckedAccess& checked_;
  Buffer<std::uint8_t> bounce_{GatherList::kMaxSize};  ///< For what cannot be pointed at.
};

}  // namespace verbena
