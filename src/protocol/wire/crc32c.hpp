#pragma once

#include "base/bytes.hpp"

namespace verbena::wire {

/// Castagnoli's CRC, which guards iWARP's frames. It uses the processor's instruction if it can.
std::uint32_t crc32c(Bytes bytes);

/// The same CRC, without the instruction.
std::uint32_t crc32c_by_table(Bytes bytes);

}  // namespace verbena::wire
