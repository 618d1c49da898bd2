#include "lab/trace/summary.hpp"

#include "lab/trace/words.hpp"

namespace verbena::trace {
namespace {

/// The first failure is the cause, and later ones are mostly its echoes.
constexpr std::size_t kMostFindings = 4;

const char* advice_on(const Wait& wait) {
  if (wait.request->mad) {
    return "The CM gives up when its retries run out. Check the address, that the peer is alive, "
           "and that UDP port 4791 is open both ways.";
  }
  if (wait.is_for_receiver()) {
    return "The peer has posted no receive. The work request fails with status 13, "
           "IBV_WC_RNR_RETRY_EXC_ERR, when rnr_retry runs out; with 7 it waits for ever.";
  }
  return "The work request fails with status 12, IBV_WC_RETRY_EXC_ERR, when its retries run out. "
         "Check that the peer is alive, that its QP has reached RTR, and that the ends agree on "
         "QP numbers, GIDs and PSNs.";
}

std::optional<Finding> finding_at(const Story& story, std::size_t index) {
  const Event& event = story.events[index];
  if (const auto* const silence = std::get_if<Silence>(&event)) {
    if (!silence->is_final) return std::nullopt;
    const Wait& wait = silence->wait;
    const bool is_early = wait.attempts == 1 && wait.nak == nullptr && silence->length < kStall;
    return Finding{index, caption_silence(*silence).words,
                   text("{}{}", is_early ? "The capture may only have stopped early. If not: " : "",
                        advice_on(wait))};
  }
  const Crossing& crossing = std::get<Message>(event).front();
  std::string consequence = consequence_of(*crossing.packet);
  if (consequence.empty() || crossing.packet->is_lost()) return std::nullopt;
  const Arrow arrow = caption_packet(crossing);
  return Finding{index, text("{} ({})", arrow.label, arrow.details), std::move(consequence)};
}

std::string describe_trouble(const Totals& totals) {
  std::string trouble;
  const auto add = [&](std::uint64_t count, const std::string& words) {
    if (count != 0) append_listed(trouble, words);
  };
  add(totals.lost, text("{} lost", totals.lost));
  add(totals.retransmitted, text("{} retransmitted", totals.retransmitted));
  add(totals.naks, counted(totals.naks, "NAK"));
  add(totals.stalls, counted(totals.stalls, "stall"));
  add(totals.marked, counted(totals.marked, "ECN mark"));
  add(totals.cnps, counted(totals.cnps, "CNP"));
  return trouble;
}

}  // namespace

Summary summarize(const Story& story) {
  Summary summary;
  summary.title = text("{} ↔ {}", name_of(story.ends[kLeft]), name_of(story.ends[kRight]));
  if (story.service) summary.title += text(", {}", name_of(*story.service));

  for (const Side side : {kLeft, kRight}) {
    const auto [messages, bytes] = story.totals.from[side];
    if (messages == 0 && bytes == 0) continue;
    summary.traffic.push_back(text("{} sent {} and {} of data", name_of(story.ends[side]),
                                   counted(messages, "request"), counted(bytes, "byte")));
  }

  summary.counts = counted(story.totals.packets, "packet");
  if (const std::string trouble = describe_trouble(story.totals); !trouble.empty()) {
    append_listed(summary.counts, trouble);
    summary.tone = Tone::warning;
  }

  for (std::size_t i = 0; i < story.events.size() && summary.findings.size() < kMostFindings; ++i) {
    if (auto finding = finding_at(story, i)) summary.findings.push_back(std::move(*finding));
  }
  if (!summary.findings.empty()) summary.tone = Tone::failure;
  return summary;
}

std::string overview(const Capture& capture, std::span<const Story> stories) {
  std::uint64_t packets = 0;
  for (const Story& story : stories) packets += story.totals.packets;
  return text("{} in {}, over {}", counted(packets, "packet"),
              counted(stories.size(), "connection"), span_of_time(capture.length));
}

}  // namespace verbena::trace
