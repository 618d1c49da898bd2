#pragma once

#include <nlohmann/json.hpp>

#include "base/result.hpp"

namespace verbena {

using Json = nlohmann::ordered_json;

/// What runs on a fabric now: the document of `verbena status --json`. It starts no daemon.
Result<Json> read_fabric_status(const std::string& fabric);

}  // namespace verbena
