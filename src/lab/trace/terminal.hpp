#pragma once

#include <iosfwd>

#include "lab/trace/capture.hpp"
#include "lab/trace/story.hpp"

namespace verbena::trace {

/// Prints a diagram for each story, and then the summaries, where the eye comes to rest.
void print_diagrams(std::ostream& out, const Capture& capture, std::span<const Story> stories,
                    bool has_colour);

}  // namespace verbena::trace
