#include "lab/trace/terminal.hpp"

#include <ostream>

#include "lab/trace/summary.hpp"
#include "lab/trace/words.hpp"

namespace verbena::trace {
namespace {

constexpr std::size_t kTimeWidth = 10;
constexpr std::size_t kLaneWidth = 40;  // Between the lifelines.
constexpr std::size_t kShortfall = 4;   // By how much a lost packet misses.
constexpr std::size_t kProseWidth = 96;

/// The ANSI attributes of each Tone.
constexpr std::string_view kColours[] = {"2", "", "36", "33", "31"};

std::string dashes(std::size_t count) {
  std::string line;
  while (count-- > 0) line += "─";
  return line;
}

/// What lies between the lifelines, with the label near the sender.
std::string shaft(const Arrow& arrow) {
  const std::size_t gap = arrow.arrives ? 0 : kShortfall;
  const std::size_t taken = arrow.label.size() + gap + 4;
  const std::string line = dashes(kLaneWidth - std::min(taken, kLaneWidth));
  if (arrow.from == kLeft)
    return text("─ {} {}{}{:{}}", arrow.label, line, arrow.arrives ? "▶" : "╳", "", gap);
  return text("{:{}}{}{} {} ─", "", gap, arrow.arrives ? "◀" : "╳", line, arrow.label);
}

class Printer {
 public:
  Printer(std::ostream& out, bool has_colour) : out_{out}, has_colour_{has_colour} {}

  void diagram(const Story& story) {
    const auto& [left, right] = story.ends;
    out_ << '\n';
    heading("", to_string(left.address), to_string(right.address));
    heading("ms", qp_name(left), qp_name(right));
    for (const Event& event : story.events)
      std::visit([this](const auto& each) { draw(each); }, event);
  }

  void summary(const Summary& summary) {
    out_ << '\n' << bold(summary.title) << '\n';
    for (const std::string& line : summary.traffic) out_ << "  " << line << '\n';
    out_ << "  " << paint(std::min(summary.tone, Tone::warning), summary.counts) << '\n';
    for (const Finding& finding : summary.findings) {
      out_ << "  " << paint(Tone::failure, finding.what) << '\n';
      paragraph(finding.advice);
    }
  }

  void warning(const std::string& words) { out_ << '\n' << paint(Tone::warning, words) << '\n'; }

 private:
  void heading(std::string_view time, std::string_view left, std::string_view right) {
    const std::size_t room = kLaneWidth + 1 - std::min(left.size(), kLaneWidth);
    out_ << text("{:>{}}  {}\n", time, kTimeWidth, bold(text("{} {:>{}}", left, right, room)));
  }

  void draw(const Message& message) {
    draw(caption_message(message));
    if (message.size() == 1) return;
    for (const Crossing& crossing : message) {
      if (crossing.packet->is_lost()) draw(caption_packet(crossing));
    }
  }

  void draw(const Arrow& arrow) {
    const bool goes_right = arrow.from == kLeft;
    std::string line =
        text("{:{}.3f}  {}{}{}", in_milliseconds(arrow.time), kTimeWidth, goes_right ? "├" : "│",
             paint(arrow.tone, shaft(arrow)), goes_right ? "│" : "┤");
    if (!arrow.details.empty()) line += "  " + paint(Tone::quiet, arrow.details);
    for (const Remark& remark : arrow.remarks)
      line += "  " + paint(remark.tone, text("[{}]", remark.words));
    out_ << line << '\n';
  }

  void draw(const Silence& silence) {
    const Remark remark = caption_silence(silence);
    out_ << text("{:{}}  ┆{:{}}┆  {}\n", "", kTimeWidth, "", kLaneWidth,
                 paint(remark.tone, remark.words));
  }

  void paragraph(std::string_view words) {
    while (!words.empty()) {
      const std::size_t end =
          words.size() <= kProseWidth ? std::string_view::npos : words.rfind(' ', kProseWidth);
      out_ << "    " << words.substr(0, end) << '\n';
      words = end == std::string_view::npos ? "" : words.substr(end + 1);
    }
  }

  std::string paint(Tone tone, const std::string& words) const {
    return styled(kColours[static_cast<unsigned>(tone)], words);
  }
  std::string bold(const std::string& words) const { return styled("1", words); }
  std::string styled(std::string_view attributes, const std::string& words) const {
    return has_colour_ && !attributes.empty() ? text("\x1b[{}m{}\x1b[0m", attributes, words)
                                              : words;
  }

  std::ostream& out_;
  bool has_colour_;
};

}  // namespace

void print_diagrams(std::ostream& out, const Capture& capture, std::span<const Story> stories,
                    bool has_colour) {
  Printer printer{out, has_colour};
  out << capture.name << ": " << overview(capture, stories) << '\n';
  for (const Story& story : stories) printer.diagram(story);
  for (const Story& story : stories) printer.summary(summarize(story));
  for (const std::string& warning : capture.warnings) printer.warning(warning);
}

}  // namespace verbena::trace
