#pragma once

#include "base/result.hpp"
#include "base/time.hpp"

/// The commands that look at running programs.
namespace verbena {

Result<> print_status(const std::string& fabric, bool as_json);
Result<> print_qp(const std::string& fabric, const std::string& number, bool as_json);
/// Rates over each interval, `count` times.
Result<> show_top(const std::string& fabric, Duration interval, std::uint64_t count);

}  // namespace verbena
