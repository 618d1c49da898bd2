#include "os/address_space.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <array>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <optional>

#include "os/descriptor.hpp"

namespace verbena::os {
namespace {

constexpr const char* kMapsFile = "/proc/thread-self/maps";

struct Mapping {
  std::uintptr_t start;
  std::uintptr_t end;
  bool is_readable;
  bool is_writable;
  bool is_file;
};

/// The front of PROCMAP_QUERY's argument, which the headers of older systems lack.
struct MapQuery {
  std::uint64_t size = sizeof(MapQuery);
  std::uint64_t flags = 0;
  std::uint64_t address = 0;
  std::uint64_t start = 0, end = 0, protection = 0, page_size = 0, offset = 0, inode = 0;
};
constexpr unsigned long kMapQuery = _IOC(_IOC_READ | _IOC_WRITE, 'f', 17, 104);

bool populate(std::uintptr_t start, std::size_t length, int advice) {
  const std::uintptr_t slack = start % static_cast<std::uintptr_t>(getpagesize());
  return madvise(reinterpret_cast<void*>(start - slack), length + slack, advice) == 0;
}

/// Walks the range. `mapping_at(address)` gives the mapping that holds the address, if any.
template <class Find>
Result<> check_range(std::uintptr_t start, std::size_t length, bool writable, Find mapping_at) {
  for (std::uintptr_t address = start; address < start + length;) {
    const std::optional<Mapping> mapping = mapping_at(address);
    if (!mapping)
      return refuse(EFAULT, "nothing is mapped at {:#x}; check the address and length", address);
    if (!mapping->is_readable)
      return refuse(EFAULT, "the memory at {:#x} is not readable", address);
    if (writable && !mapping->is_writable) {
      return refuse(EFAULT, "the memory at {:#x} is read-only; register it without write access",
                    address);
    }
    address = std::min(mapping->end, start + length);
    if (mapping->is_file && !populate(address - 1, 1, MADV_POPULATE_READ) && errno == EFAULT) {
      return refuse(EFAULT, "{:#x} lies beyond the end of the mapped file; extend the file",
                    address - 1);
    }
  }
  return {};
}

}  // namespace

Result<> check_mapped(std::uintptr_t start, std::size_t length, bool writable) {
  auto maps = adopt(open(kMapsFile, O_RDONLY | O_CLOEXEC), "read the memory map in /proc");
  VERBENA_CHECK(maps);
  bool is_supported = true;
  auto verdict =
      check_range(start, length, writable, [&](std::uintptr_t address) -> std::optional<Mapping> {
        MapQuery query{.address = address};
        if (ioctl(maps->get(), kMapQuery, &query) != 0) {
          is_supported = errno == ENOENT;
          return std::nullopt;
        }
        return Mapping{query.start, query.end, (query.protection & PROT_READ) != 0,
                       (query.protection & PROT_WRITE) != 0, query.inode != 0};
      });
  return is_supported ? verdict : check_mapped_by_listing(start, length, writable);
}

Result<> check_mapped_by_listing(std::uintptr_t start, std::size_t length, bool writable) {
  const std::unique_ptr<FILE, int (*)(FILE*)> maps{std::fopen(kMapsFile, "re"), std::fclose};
  if (maps == nullptr) return failed_to("read the memory map in /proc");
  return check_range(
      start, length, writable, [&](std::uintptr_t address) -> std::optional<Mapping> {
        Mapping mapping{};
        std::array<char, 5> protection{};
        std::uintptr_t inode = 0;
        while (mapping.end <= address) {
          // NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers.
          if (std::fscanf(maps.get(), "%" SCNxPTR "-%" SCNxPTR " %4s %*s %*s %" SCNuPTR "%*[^\n]",
                          &mapping.start, &mapping.end, protection.data(), &inode) != 4) {
            return std::nullopt;
          }
        }
        if (mapping.start > address) return std::nullopt;
        return Mapping{mapping.start, mapping.end, protection[0] == 'r', protection[1] == 'w',
                       inode != 0};
      });
}

std::uint64_t locked_memory_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur;
}

void prefetch(std::uintptr_t start, std::size_t length, bool writable) {
  populate(start, length, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

bool try_read(const std::uint8_t* from, MutableBytes to) {
  const iovec safe{to.data(), to.size()};
  const iovec unsure{const_cast<std::uint8_t*>(from), to.size()};
  return process_vm_readv(gettid(), &safe, 1, &unsure, 1, 0) == std::ssize(to);
}

bool read_if_mapped(const std::uint8_t* from, MutableBytes to) {
  errno = EFAULT;  // A short read does not set it.
  if (try_read(from, to)) return true;
  if (errno == EFAULT || !check_mapped(reinterpret_cast<std::uintptr_t>(from), to.size(), false))
    return false;
  std::memcpy(to.data(), from, to.size());
  return true;
}

bool try_write(Bytes from, std::uint8_t* to) {
  // The kernel copies pieces in order, so a short last piece keeps the last bytes last.
  const std::size_t body = from.size() - std::min(from.size(), sizeof(std::uint64_t));
  const iovec safe{const_cast<std::uint8_t*>(from.data()), from.size()};
  const std::array<iovec, 2> unsure{{{to, body}, {to + body, from.size() - body}}};
  return process_vm_writev(gettid(), &safe, 1, unsure.data(), unsure.size(), 0) == std::ssize(from);
}

bool is_writable(std::uint64_t* word) {
  // Has the kernel add zero to the word, atomically, and wake whoever waits on a dummy.
  int dummy = 0;
  return syscall(SYS_futex, &dummy, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, word,
                 FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0)) >= 0;
}

}  // namespace verbena::os
