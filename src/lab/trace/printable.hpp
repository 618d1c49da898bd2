#pragma once

#include <string>

namespace verbena::trace {

/// Someone else's text, made safe to show: control characters, marks that turn the direction of
/// writing and bytes that are not UTF-8 are spelled out, as in \x1b.
std::string printable(std::string_view raw);

}  // namespace verbena::trace
