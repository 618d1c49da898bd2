#include "lab/trace/page.hpp"

#include <ostream>

#include "lab/trace/excerpt.hpp"
#include "lab/trace/page_style.hpp"
#include "lab/trace/summary.hpp"
#include "lab/trace/words.hpp"

namespace verbena::trace {
namespace {

// What a browser lays out without a wait.
constexpr std::size_t kMostConnections = 200;
constexpr std::size_t kMostRows = 5'000;
constexpr std::size_t kMostPackets = 20'000;
constexpr std::size_t kFewestPacketsOfRow = 8;

/// The CSS class of each Tone.
constexpr std::string_view kToneClasses[] = {"quiet", "plain", "management", "warning", "failure"};

std::string_view class_of(Tone tone) { return kToneClasses[static_cast<unsigned>(tone)]; }

/// For the content of an element. Nothing from the file goes into an attribute.
std::string escaped(std::string_view words) {
  std::string safe;
  for (const char letter : words) {
    if (letter == '&') {
      safe += "&amp;";
    } else if (letter == '<') {
      safe += "&lt;";
    } else if (letter == '>') {
      safe += "&gt;";
    } else {
      safe += letter;
    }
  }
  return safe;
}

std::string chips(std::span<const Remark> remarks) {
  std::string html;
  for (const Remark& remark : remarks)
    html += text(" <span class='chip {}'>{}</span>", class_of(remark.tone), escaped(remark.words));
  return html;
}

/// The largest share of rows for each story that keeps them all within kMostRows.
std::size_t fair_share(std::vector<std::size_t> needs) {
  std::ranges::sort(needs);
  std::size_t rows = kMostRows, takers = needs.size();
  for (const std::size_t need : needs) {
    if (need * takers > rows) return rows / takers;
    rows -= need;
    --takers;
  }
  return kMostRows;
}

class Page {
 public:
  Page(std::ostream& out, std::span<const Story> stories) : out_{out}, stories_{stories} {
    shown_ = excerpt(stories.size(), kMostConnections,
                     [&](std::size_t i) { return summarize(stories[i]).tone >= Tone::warning; });
    std::vector<std::size_t> needs;
    for (const std::size_t i : shown_) needs.push_back(stories[i].events.size());
    rows_of_story_ = fair_share(needs);
    std::size_t rows = 0;
    for (const std::size_t need : needs) rows += std::min(need, rows_of_story_);
    packets_of_row_ = std::max(kFewestPacketsOfRow, kMostPackets / std::max<std::size_t>(rows, 1));
    is_abridged_ = shown_.size() < stories.size() ||
                   std::ranges::any_of(needs, [&](auto need) { return need > rows_of_story_; });
  }

  void write(const Capture& capture) {
    out_ << text(
        "<!DOCTYPE html>\n<html lang='en'>\n<meta charset='utf-8'>\n"
        "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
        "<meta http-equiv='Content-Security-Policy' "
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        "<title>{0} · verbena trace</title>\n<style>{1}</style>\n"
        "<header><p class='brand'>verbena trace</p><h1>{0}</h1><p>{2}</p></header>\n<main>\n",
        escaped(capture.name), kPageStyle, overview(capture, stories_));
    for (const std::string& warning : capture.warnings) notice(warning);
    if (is_abridged_) {
      notice(text(
          "A page is limited to {} connections and {} rows, so this one keeps the beginning, the "
          "end and the surroundings of trouble. The totals count everything. Narrow it with --qp, "
          "or leave out --html to see it all.",
          kMostConnections, kMostRows));
    }
    for (const std::size_t i : shown_) summary(i);
    for (const std::size_t i : shown_) diagram(i);
    out_ << "</main>\n</html>\n";
  }

 private:
  void notice(std::string_view words) {
    out_ << text("<p class='notice warning'>{}</p>\n", escaped(words));
  }

  void summary(std::size_t number) {
    const Summary summary = summarize(stories_[number]);
    out_ << text("<article class='{}'><h2><a href='#c{}'>{}</a></h2><p class='counts'>{}</p>",
                 class_of(summary.tone), number, escaped(summary.title), summary.counts);
    for (const std::string& line : summary.traffic) out_ << text("<p>{}</p>", escaped(line));
    for (const Finding& finding : summary.findings) {
      out_ << text("<p class='finding'><a href='#c{}e{}'>{}</a>{}</p>", number, finding.event,
                   escaped(finding.what), escaped(finding.advice));
    }
    out_ << "</article>\n";
  }

  void diagram(std::size_t number) {
    const Story& story = stories_[number];
    out_ << text("<section id='c{}'><div class='row ends'><time>ms</time><span>", number);
    for (const Endpoint& end : story.ends)
      out_ << text("<span><b>{}</b>{}</span>", qp_name(end), to_string(end.address));
    out_ << "</span></div>\n";

    std::size_t next = 0;
    for (const std::size_t i : excerpt(story.events.size(), rows_of_story_, [&](std::size_t at) {
           return is_notable(story.events[at]);
         })) {
      if (i != next) interlude("", {Tone::quiet, counted(i - next, "row") + " left out"});
      next = i + 1;
      const std::string id = text(" id='c{}e{}'", number, i);
      if (const auto* const silence = std::get_if<Silence>(&story.events[i])) {
        interlude(id, caption_silence(*silence));
      } else {
        message(id, std::get<Message>(story.events[i]));
      }
    }
    out_ << "</section>\n";
  }

  void interlude(std::string_view id, const Remark& remark) {
    out_ << text(
        "<div{} class='row interlude {}'><time></time><span class='lane'>{}</span></div>\n", id,
        class_of(remark.tone), escaped(remark.words));
  }

  void message(std::string_view id, const Message& message) {
    out_ << text("<details{}>", id);
    Arrow whole = caption_message(message);
    if (auto losses = caption_losses(message)) whole.remarks.push_back(std::move(*losses));
    arrow("summary", whole);

    std::size_t next = 0;
    for (const std::size_t i : excerpt(message.size(), packets_of_row_,
                                       [&](std::size_t at) { return is_notable(message[at]); })) {
      if (i != next) interlude("", {Tone::quiet, counted(i - next, "packet") + " left out"});
      next = i + 1;
      const Packet& packet = *message[i].packet;
      Arrow part = caption_packet(message[i]);
      if (packet.header.ack_requested && packet.is_reliable())
        append_listed(part.details, "asks for an ACK");
      append_listed(part.details, text("frame {}", packet.frame));
      arrow("div", part);
    }
    out_ << "</details>\n";
  }

  void arrow(std::string_view element, const Arrow& arrow) {
    out_ << text(
        "<{0} class='row {1}'><time>{2:.3f}</time><span class='lane arrow {3}{4}'>{5}</span>"
        "<span class='about'>{6}{7}</span></{0}>",
        element, class_of(arrow.tone), in_milliseconds(arrow.time),
        arrow.from == kLeft ? "right" : "left", arrow.arrives ? "" : " lost", escaped(arrow.label),
        escaped(arrow.details), chips(arrow.remarks));
  }

  std::ostream& out_;
  std::span<const Story> stories_;
  std::vector<std::size_t> shown_;
  std::size_t rows_of_story_;
  std::size_t packets_of_row_;
  bool is_abridged_;
};

}  // namespace

void write_page(std::ostream& out, const Capture& capture, std::span<const Story> stories) {
  Page{out, stories}.write(capture);
}

}  // namespace verbena::trace
