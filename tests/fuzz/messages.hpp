#pragma once

#include "fuzz/targets.hpp"
#include "protocol/cm/connection.hpp"
#include "protocol/cm/params.hpp"

namespace verbena::fuzz {

inline constexpr std::uint16_t kServicePort = 7471;

/// A connection manager's message of any kind, which names one of the first few IDs on each side.
cm::Message make_cm_message(Input& input, std::uint32_t first_id);

}  // namespace verbena::fuzz
