#include "protocol/verbs/dma.hpp"

#include <algorithm>
#include <atomic>

namespace verbena {
namespace {

bool needs_checked_access(Extent extent) {
  return extent.backing == Backing::on_demand || extent.backing == Backing::checked;
}

}  // namespace

tl::unexpected<Error> Dma::not_mapped(Extent extent) const {
  const void* const address = extent.data;
  if (extent.backing == Backing::on_demand) {
    return refuse(EFAULT,
                  "on-demand memory at {} is not mapped, or not with that protection; map it first",
                  address);
  }
  if (on_unmapped) on_unmapped(reinterpret_cast<std::uintptr_t>(address));
  return refuse(EFAULT,
                "the memory at {} was unmapped while it was registered; deregister it first",
                address);
}

/// Calls `visit(extent, bytes done, bytes here)` for each piece, until it returns false.
template <class Visit>
Result<> Dma::for_each_extent(Sges message, std::uint32_t offset, std::uint32_t size,
                              const Accessor& accessor, Visit visit) {
  std::uint32_t done = 0;
  for (const ibv_sge& sge : message) {
    if (done == size) break;
    if (offset >= sge.length) {
      offset -= sge.length;
      continue;
    }
    auto extent = keys.translate(sge, accessor);
    VERBENA_CHECK(extent);
    extent->data += offset;
    const std::uint32_t here = std::min(sge.length - offset, size - done);
    if (!visit(*extent, done, here)) return not_mapped(*extent);
    done += here;
    offset = 0;
  }
  return {};
}

Result<> Dma::gather_pieces(Sges message, std::uint32_t offset, std::uint32_t size,
                            const Accessor& accessor, GatherList& out) {
  return for_each_extent(message, offset, size, accessor,
                         [&](Extent extent, std::uint32_t done, std::uint32_t here) {
                           if (extent.backing == Backing::mapped) [[likely]] {
                             out.append({extent.data, here});
                             return true;
                           }
                           const MutableBytes copy = bounce_.slice(done, here);
                           out.append(copy);
                           if (needs_checked_access(extent))
                             return checked_.read(extent.data, copy);
                           std::ranges::fill(copy, 0);
                           return true;
                         });
}

bool Dma::gather_again(const ibv_sge& source, std::uint32_t offset, std::uint32_t size,
                       const Accessor& accessor, GatherList& out) {
  if (size == 0) return true;
  const auto extent = keys.translate(source, accessor);
  if (!extent) return false;
  if (extent->backing == Backing::null)
    return gather({&source, 1}, offset, size, accessor, out).has_value();
  const MutableBytes copy = bounce_.slice(0, size);
  out.append(copy);
  return checked_.read_again(extent->data + offset, copy);
}

Result<> Dma::scatter_pieces(Sges message, std::uint32_t offset, Bytes bytes,
                             const Accessor& accessor) {
  return for_each_extent(message, offset, static_cast<std::uint32_t>(bytes.size()), accessor,
                         [&](Extent extent, std::uint32_t done, std::uint32_t here) {
                           const Bytes piece = bytes.subspan(done, here);
                           if (extent.backing == Backing::mapped)
                             store_tail_last(piece, extent.data);
                           return !needs_checked_access(extent) ||
                                  checked_.write(piece, extent.data);
                         });
}

Result<std::uint64_t*> Dma::word(std::uint64_t address, std::uint32_t key,
                                 const Accessor& accessor) {
  auto extent = keys.translate({address, sizeof(std::uint64_t), key}, accessor);
  VERBENA_CHECK(extent);
  if (reinterpret_cast<std::uintptr_t>(extent->data) % sizeof(std::uint64_t) != 0) {
    return refuse(EINVAL,
                  "the memory behind {:#x} is not 8-byte aligned; align the MR's iova as "
                  "its memory is",
                  address);
  }
  auto* const word = reinterpret_cast<std::uint64_t*>(extent->data);
  if (needs_checked_access(*extent) && !checked_.is_writable(word)) return not_mapped(*extent);
  return word;
}

}  // namespace verbena
