#include "lab/trace/summary.hpp"

#include "lab/trace/describe.hpp"

namespace verbena::trace {
namespace {

/// The first failure is the cause, and later ones are mostly its consequences.
constexpr std::size_t kMaxFindings = 4;

const char* advice_on(const PendingRequest& pending) {
  if (pending.request->mad) {
    return "The CM gives up when its retries run out. Check the address, that the peer is alive, "
           "and that UDP port 4791 is open both ways.";
  }
  if (pending.got_rnr_nak()) {
    return "The peer has posted no receive. The work request fails with status 13, "
           "IBV_WC_RNR_RETRY_EXC_ERR, when rnr_retry runs out; with 7 it waits for ever.";
  }
  return "The work request fails with status 12, IBV_WC_RETRY_EXC_ERR, when its retries run out. "
         "Check that the peer is alive, that its QP has reached RTR, and that the ends agree on "
         "QP numbers, GIDs and PSNs.";
}

std::optional<Finding> finding_at(const Timeline& timeline, std::size_t index) {
  const Event& event = timeline.events[index];
  if (const auto* const stall = std::get_if<Stall>(&event)) {
    if (!stall->is_final) return std::nullopt;
    const PendingRequest& pending = stall->pending;
    const bool is_early =
        pending.attempts == 1 && pending.nak == nullptr && stall->length < kStallThreshold;
    return Finding{index, caption_stall(*stall).content,
                   text("{}{}", is_early ? "The capture may only have stopped early. If not: " : "",
                        advice_on(pending))};
  }
  const DirectedPacket& directed = std::get<Message>(event).front();
  std::string consequence = consequence_of(*directed.packet);
  if (consequence.empty() || directed.packet->is_lost()) return std::nullopt;
  const Arrow arrow = caption_packet(directed);
  return Finding{index, text("{} ({})", arrow.label, arrow.details), std::move(consequence)};
}

std::string describe_problems(const Totals& totals) {
  std::string problems;
  const auto add = [&](std::uint64_t count, const std::string& content) {
    if (count != 0) append_listed(problems, content);
  };
  add(totals.lost, text("{} lost", totals.lost));
  add(totals.retransmitted, text("{} retransmitted", totals.retransmitted));
  add(totals.naks, counted(totals.naks, "NAK"));
  add(totals.stalls, counted(totals.stalls, "stall"));
  add(totals.marked, counted(totals.marked, "ECN mark"));
  add(totals.cnps, counted(totals.cnps, "CNP"));
  return problems;
}

}  // namespace

Summary summarize(const Timeline& timeline) {
  Summary summary;
  summary.title = text("{} ↔ {}", name_of(timeline.ends[kLeft]), name_of(timeline.ends[kRight]));
  if (timeline.service) summary.title += text(", {}", name_of(*timeline.service));

  for (const Side side : {kLeft, kRight}) {
    const auto [messages, bytes] = timeline.totals.from[side];
    if (messages == 0 && bytes == 0) continue;
    summary.traffic.push_back(text("{} sent {} and {} of data", name_of(timeline.ends[side]),
                                   counted(messages, "request"), counted(bytes, "byte")));
  }

  summary.counts = counted(timeline.totals.packets, "packet");
  if (const std::string problems = describe_problems(timeline.totals); !problems.empty()) {
    append_listed(summary.counts, problems);
    summary.severity = Severity::warning;
  }

  for (std::size_t i = 0; i < timeline.events.size() && summary.findings.size() < kMaxFindings;
       ++i) {
    if (auto finding = finding_at(timeline, i)) summary.findings.push_back(std::move(*finding));
  }
  if (!summary.findings.empty()) summary.severity = Severity::failure;
  return summary;
}

std::string overview(const Capture& capture, std::span<const Timeline> timelines) {
  std::uint64_t packets = 0;
  for (const Timeline& timeline : timelines) packets += timeline.totals.packets;
  return text("{} in {}, over {}", counted(packets, "packet"),
              counted(timelines.size(), "connection"), format_duration(capture.length));
}

}  // namespace verbena::trace
