#include "lab/trace/caption.hpp"

#include "base/text.hpp"
#include "lab/trace/describe.hpp"

namespace verbena::trace {
namespace {

/// The limit for one message. Each packet still shows its own comment.
constexpr std::size_t kMaxComments = 4;

Severity severity_of(const DirectedPacket& directed) {
  using enum Packet::Kind;
  const Packet& packet = *directed.packet;
  if (packet.is_lost() || packet.kind == malformed || !consequence_of(packet).empty())
    return Severity::failure;
  if (packet.is_nak() || packet.kind == congestion || packet.kind == unknown ||
      directed.ordering == Ordering::retransmitted ||
      directed.ordering == Ordering::unexpected_psn) {
    return Severity::warning;
  }
  if (packet.mad) return Severity::management;
  return packet.traits().operation == wire::Operation::acknowledge ? Severity::quiet
                                                                   : Severity::plain;
}

const char* name_of_ordering(Ordering ordering) {
  constexpr const char* kNames[] = {"", "out of order", "duplicate", "retransmitted",
                                    "no such PSN has been sent"};
  return kNames[static_cast<unsigned>(ordering)];
}

std::string label_of(const Packet& packet) {
  std::string label = name_of(packet);
  if (packet.kind != Packet::Kind::transport) return label;
  const wire::OpcodeTraits& traits = packet.traits();
  if (traits.position != wire::Position::only) append_listed(label, name_of(traits.position), " ");
  if (traits.has_payload) append_listed(label, counted(packet.size, "byte"), " ");
  if (traits.operation == wire::Operation::read && !packet.is_truncated)
    append_listed(label, counted(packet.header.length, "byte"), " ");
  return label;
}

void append_fields(std::string& details, const Packet& packet) {
  if (const std::string fields = fields_of(packet); !fields.empty()) append_listed(details, fields);
}

/// What the packets of a message add up to.
struct MessageTotals {
  const Packet* first;
  const Packet* last;
  std::uint64_t packets = 0, bytes = 0;

  explicit MessageTotals(const Message& message) : first{message.front().packet}, last{first} {
    for (const DirectedPacket& directed : message) {
      if (directed.ordering == Ordering::duplicate && directed.packet != first) continue;
      ++packets;
      bytes += directed.packet->size;
      if (directed.packet->header.psn.ahead_of(last->header.psn) > 0) last = directed.packet;
    }
  }

  std::uint64_t missing() const {
    const std::uint64_t psns = (last->header.psn - first->header.psn.value()).value() + 1;
    return psns - std::min(psns, packets);
  }
  bool is_whole() const {
    return first->traits().first() && last->traits().last() && missing() == 0;
  }
};

void annotate_counts(const Message& message, std::vector<Annotation>& annotations) {
  const auto annotate = [&](Severity severity, std::string_view what, auto applies) {
    const auto count = static_cast<std::size_t>(std::ranges::count_if(message, applies));
    if (count == message.size()) {
      annotations.push_back({severity, std::string{what}});
    } else if (count != 0) {
      annotations.push_back({severity, text("{} ({})", what, counted(count, "packet"))});
    }
  };
  for (const Ordering ordering : {Ordering::retransmitted, Ordering::out_of_order,
                                  Ordering::duplicate, Ordering::unexpected_psn})
    annotate(Severity::warning, name_of_ordering(ordering),
             [ordering](const DirectedPacket& c) { return c.ordering == ordering; });
  annotate(Severity::warning, "ECN CE",
           [](const DirectedPacket& c) { return c.packet->is_ecn_marked; });
}

/// Packets of one message that have the same comment.
struct CommentGroup {
  const Packet* first;
  std::size_t others = 0;

  std::string describe() const {
    return text("PSN {}{}: {}", first->header.psn.value(),
                others == 0 ? "" : text(" and {} more", others), first->comment);
  }
};

/// A rule such as a delay says the same of many packets, so each comment is given once.
void annotate_comments(const Message& message, std::vector<Annotation>& annotations) {
  std::vector<CommentGroup> groups;
  std::size_t left_out = 0;
  for (const DirectedPacket& directed : message) {
    const Packet& packet = *directed.packet;
    if (packet.comment.empty() || packet.is_lost()) continue;
    const auto same = std::ranges::find_if(
        groups, [&](const CommentGroup& each) { return each.first->comment == packet.comment; });
    if (same != groups.end()) {
      ++same->others;
    } else if (groups.size() < kMaxComments) {
      groups.push_back({&packet});
    } else {
      ++left_out;
    }
  }
  for (const CommentGroup& group : groups)
    annotations.push_back({Severity::plain, group.describe()});
  if (left_out != 0) annotations.push_back({Severity::plain, counted(left_out, "more comment")});
}

std::string subject_of(const Packet& request) {
  if (request.mad) return name_of(request);
  return text("{} at PSN {}", name_of(request), request.header.psn.value());
}

}  // namespace

Arrow caption_packet(const DirectedPacket& directed) {
  const Packet& packet = *directed.packet;
  Arrow arrow{packet.time, directed.from, !packet.is_lost(), severity_of(directed),
              label_of(packet)};
  if (!packet.mad && packet.kind != Packet::Kind::congestion)
    arrow.details = text("PSN {}", packet.header.psn.value());
  append_fields(arrow.details, packet);
  if (directed.ordering != Ordering::in_order)
    arrow.annotations.push_back({Severity::warning, name_of_ordering(directed.ordering)});
  if (packet.is_ecn_marked) arrow.annotations.push_back({Severity::warning, "ECN CE"});
  if (!packet.comment.empty())
    arrow.annotations.push_back(
        {packet.is_lost() ? Severity::failure : Severity::plain, packet.comment});
  return arrow;
}

Arrow caption_message(const Message& message) {
  if (message.size() == 1) return caption_packet(message.front());
  const MessageTotals totals{message};
  const Packet& first = *totals.first;
  Arrow arrow{first.time, message.front().from};
  arrow.arrives = std::ranges::any_of(message, [](auto& each) { return !each.packet->is_lost(); });
  if (message.front().ordering == Ordering::retransmitted) arrow.severity = Severity::warning;
  if (!arrow.arrives) arrow.severity = Severity::failure;
  arrow.label = text("{}{} {}", name_of(first), totals.is_whole() ? "" : " (part)",
                     counted(totals.bytes, "byte"));
  arrow.details = text("{}, PSN {}", counted(message.size(), "packet"), first.header.psn.value());
  if (totals.last != &first) arrow.details += text("-{}", totals.last->header.psn.value());
  append_fields(arrow.details, first);
  if (totals.last != &first && !totals.last->is_truncated &&
      totals.last->traits().trailer != wire::Trailer::none)
    append_fields(arrow.details, *totals.last);

  if (totals.missing() != 0)
    arrow.annotations.push_back(
        {Severity::warning, counted(totals.missing(), "packet") + " missing"});
  annotate_counts(message, arrow.annotations);
  annotate_comments(message, arrow.annotations);
  return arrow;
}

std::optional<Annotation> caption_losses(const Message& message) {
  const auto is_lost = [](const DirectedPacket& directed) { return directed.packet->is_lost(); };
  const auto first = std::ranges::find_if(message, is_lost);
  if (message.size() == 1 || first == message.end()) return std::nullopt;
  const auto others = static_cast<std::size_t>(std::count_if(first + 1, message.end(), is_lost));
  return Annotation{Severity::failure, CommentGroup{first->packet, others}.describe()};
}

Annotation caption_stall(const Stall& stall) {
  const PendingRequest& pending = stall.pending;
  const std::string subject = subject_of(*pending.request);
  const std::string length = format_duration(stall.length);
  if (!stall.is_final) {
    return {Severity::warning,
            text("stall: {} of silence while {} {}", length, subject,
                 pending.got_rnr_nak() ? "waits for the receiver" : "is unanswered")};
  }
  return {Severity::failure,
          text("{} was never {}: sent {}, and the capture ends {}", subject,
               pending.nak ? "accepted" : "answered",
               pending.attempts == 1 ? "once" : counted(pending.attempts, "time"),
               stall.length < 1us ? "there" : length + " later")};
}

bool is_notable(const DirectedPacket& directed) {
  return severity_of(directed) >= Severity::warning || directed.ordering != Ordering::in_order;
}

bool is_notable(const Event& event) {
  const auto* const message = std::get_if<Message>(&event);
  return message == nullptr ||
         std::ranges::any_of(*message, [](auto& each) { return is_notable(each); });
}

}  // namespace verbena::trace
