#pragma once

#include "lab/trace/story.hpp"

/// The words on a diagram, which are the same in the terminal and on the page.
namespace verbena::trace {

/// How much attention something deserves.
enum class Tone : std::uint8_t { quiet, plain, management, warning, failure };

struct Remark {
  Tone tone;
  std::string words;
};

struct Arrow {
  Duration time;
  Side from;
  bool arrives = true;
  Tone tone = Tone::plain;
  std::string label;    ///< What it is. ASCII, and short enough to sit on the arrow.
  std::string details;  ///< Its PSNs and header fields.
  std::vector<Remark> remarks;
};

Arrow caption_packet(const Crossing& crossing);

/// A message of several packets arrives if any of them does. Its caption leaves out the others.
Arrow caption_message(const Message& message);

/// The lost packets of such a message in one remark, for where they are not drawn.
std::optional<Remark> caption_losses(const Message& message);

Remark caption_silence(const Silence& silence);

/// Whether a reader who looks for trouble would stop here.
bool is_notable(const Crossing& crossing);
bool is_notable(const Event& event);

}  // namespace verbena::trace
