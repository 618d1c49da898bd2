#pragma once

#include "base/bytes.hpp"
#include "base/result.hpp"

/// Questions about this process's own memory that do not risk a fault.
namespace verbena::os {

/// Fails with EFAULT unless the whole range is mapped, readable and, if asked, writable.
Result<> check_mapped(std::uintptr_t start, std::size_t length, bool writable);

/// The same by reading the whole list of mappings, which is all that Linux before 6.11 offers.
Result<> check_mapped_by_listing(std::uintptr_t start, std::size_t length, bool writable);

std::uint64_t locked_memory_limit();

/// Faults a range in, if the kernel can, to save time later.
void prefetch(std::uintptr_t start, std::size_t length, bool writable);

// The kernel makes these accesses, so an unmapped page is an error and not a signal.
bool try_read(const std::uint8_t* from, MutableBytes to);
bool try_write(Bytes from, std::uint8_t* to);
bool is_writable(std::uint64_t* word);

/// try_read() or, where a seccomp filter refuses that, a check and then a copy.
bool read_if_mapped(const std::uint8_t* from, MutableBytes to);

}  // namespace verbena::os
