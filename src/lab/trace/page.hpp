#pragma once

#include <iosfwd>

#include "lab/trace/capture.hpp"
#include "lab/trace/story.hpp"

namespace verbena::trace {

/// Writes one HTML page that has no scripts and loads nothing.
void write_page(std::ostream& out, const Capture& capture, std::span<const Story> stories);

}  // namespace verbena::trace
