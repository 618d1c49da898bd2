#include "lab/trace/caption.hpp"

#include "base/text.hpp"
#include "lab/trace/words.hpp"

namespace verbena::trace {
namespace {

/// On one message. Each packet still shows its own.
constexpr std::size_t kMostComments = 4;

Tone tone_of(const Crossing& crossing) {
  using enum Packet::Kind;
  const Packet& packet = *crossing.packet;
  if (packet.is_lost() || packet.kind == malformed || !consequence_of(packet).empty())
    return Tone::failure;
  if (packet.is_nak() || packet.kind == congestion || packet.kind == unknown ||
      crossing.turn == Turn::retransmitted || crossing.turn == Turn::stray) {
    return Tone::warning;
  }
  if (packet.mad) return Tone::management;
  return packet.traits().operation == wire::Operation::acknowledge ? Tone::quiet : Tone::plain;
}

const char* name_of_turn(Turn turn) {
  constexpr const char* kNames[] = {"", "out of order", "duplicate", "retransmitted",
                                    "no such PSN has been sent"};
  return kNames[static_cast<unsigned>(turn)];
}

std::string label_of(const Packet& packet) {
  std::string label = name_of(packet);
  if (packet.kind != Packet::Kind::transport) return label;
  const wire::OpcodeTraits& traits = packet.traits();
  if (traits.position != wire::Position::only) append_listed(label, name_of(traits.position), " ");
  if (traits.has_payload()) append_listed(label, counted(packet.size, "byte"), " ");
  if (traits.operation == wire::Operation::read && !packet.is_cut)
    append_listed(label, counted(packet.header.length, "byte"), " ");
  return label;
}

void append_fields(std::string& details, const Packet& packet) {
  if (const std::string fields = fields_of(packet); !fields.empty()) append_listed(details, fields);
}

/// What the packets of a message add up to.
struct Extent {
  const Packet* first;
  const Packet* last;
  std::uint64_t packets = 0, bytes = 0;

  explicit Extent(const Message& message) : first{message.front().packet}, last{first} {
    for (const Crossing& crossing : message) {
      if (crossing.turn == Turn::duplicate && crossing.packet != first) continue;
      ++packets;
      bytes += crossing.packet->size;
      if (crossing.packet->header.psn.ahead_of(last->header.psn) > 0) last = crossing.packet;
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

void remark_on_counts(const Message& message, std::vector<Remark>& remarks) {
  const auto remark = [&](Tone tone, std::string_view what, auto applies) {
    const auto count = static_cast<std::size_t>(std::ranges::count_if(message, applies));
    if (count == message.size()) {
      remarks.push_back({tone, std::string{what}});
    } else if (count != 0) {
      remarks.push_back({tone, text("{} ({})", what, counted(count, "packet"))});
    }
  };
  for (const Turn turn : {Turn::retransmitted, Turn::late, Turn::duplicate, Turn::stray})
    remark(Tone::warning, name_of_turn(turn), [turn](const Crossing& c) { return c.turn == turn; });
  remark(Tone::warning, "ECN CE", [](const Crossing& c) { return c.packet->is_marked; });
}

/// The comment of some packets in a message.
struct Mention {
  const Packet* first;
  std::size_t others = 0;

  std::string words() const {
    return text("PSN {}{}: {}", first->header.psn.value(),
                others == 0 ? "" : text(" and {} more", others), first->comment);
  }
};

/// A rule such as a delay says the same of many packets, so each comment is given once.
void remark_on_comments(const Message& message, std::vector<Remark>& remarks) {
  std::vector<Mention> mentions;
  std::size_t left_out = 0;
  for (const Crossing& crossing : message) {
    const Packet& packet = *crossing.packet;
    if (packet.comment.empty() || packet.is_lost()) continue;
    const auto same = std::ranges::find_if(
        mentions, [&](const Mention& each) { return each.first->comment == packet.comment; });
    if (same != mentions.end()) {
      ++same->others;
    } else if (mentions.size() < kMostComments) {
      mentions.push_back({&packet});
    } else {
      ++left_out;
    }
  }
  for (const Mention& mention : mentions) remarks.push_back({Tone::plain, mention.words()});
  if (left_out != 0) remarks.push_back({Tone::plain, counted(left_out, "more comment")});
}

std::string subject_of(const Packet& request) {
  if (request.mad) return name_of(request);
  return text("{} at PSN {}", name_of(request), request.header.psn.value());
}

}  // namespace

Arrow caption_packet(const Crossing& crossing) {
  const Packet& packet = *crossing.packet;
  Arrow arrow{packet.time, crossing.from, !packet.is_lost(), tone_of(crossing), label_of(packet)};
  if (!packet.mad && packet.kind != Packet::Kind::congestion)
    arrow.details = text("PSN {}", packet.header.psn.value());
  append_fields(arrow.details, packet);
  if (crossing.turn != Turn::in_order)
    arrow.remarks.push_back({Tone::warning, name_of_turn(crossing.turn)});
  if (packet.is_marked) arrow.remarks.push_back({Tone::warning, "ECN CE"});
  if (!packet.comment.empty())
    arrow.remarks.push_back({packet.is_lost() ? Tone::failure : Tone::plain, packet.comment});
  return arrow;
}

Arrow caption_message(const Message& message) {
  if (message.size() == 1) return caption_packet(message.front());
  const Extent extent{message};
  const Packet& first = *extent.first;
  Arrow arrow{first.time, message.front().from};
  arrow.arrives = std::ranges::any_of(message, [](auto& each) { return !each.packet->is_lost(); });
  if (message.front().turn == Turn::retransmitted) arrow.tone = Tone::warning;
  if (!arrow.arrives) arrow.tone = Tone::failure;
  arrow.label = text("{}{} {}", name_of(first), extent.is_whole() ? "" : " (part)",
                     counted(extent.bytes, "byte"));
  arrow.details = text("{}, PSN {}", counted(message.size(), "packet"), first.header.psn.value());
  if (extent.last != &first) arrow.details += text("-{}", extent.last->header.psn.value());
  append_fields(arrow.details, first);
  if (extent.last != &first && !extent.last->is_cut &&
      extent.last->traits().trailer != wire::Trailer::none)
    append_fields(arrow.details, *extent.last);

  if (extent.missing() != 0)
    arrow.remarks.push_back({Tone::warning, counted(extent.missing(), "packet") + " missing"});
  remark_on_counts(message, arrow.remarks);
  remark_on_comments(message, arrow.remarks);
  return arrow;
}

std::optional<Remark> caption_losses(const Message& message) {
  const auto is_lost = [](const Crossing& crossing) { return crossing.packet->is_lost(); };
  const auto first = std::ranges::find_if(message, is_lost);
  if (message.size() == 1 || first == message.end()) return std::nullopt;
  const auto others = static_cast<std::size_t>(std::count_if(first + 1, message.end(), is_lost));
  return Remark{Tone::failure, Mention{first->packet, others}.words()};
}

Remark caption_silence(const Silence& silence) {
  const Wait& wait = silence.wait;
  const std::string subject = subject_of(*wait.request);
  const std::string length = span_of_time(silence.length);
  if (!silence.is_final) {
    return {Tone::warning,
            text("stall: {} of silence while {} {}", length, subject,
                 wait.is_for_receiver() ? "waits for the receiver" : "is unanswered")};
  }
  return {Tone::failure, text("{} was never {}: sent {}, and the capture ends {}", subject,
                              wait.nak ? "accepted" : "answered",
                              wait.attempts == 1 ? "once" : counted(wait.attempts, "time"),
                              silence.length < 1us ? "there" : length + " later")};
}

bool is_notable(const Crossing& crossing) {
  return tone_of(crossing) >= Tone::warning || crossing.turn != Turn::in_order;
}

bool is_notable(const Event& event) {
  const auto* const message = std::get_if<Message>(&event);
  return message == nullptr ||
         std::ranges::any_of(*message, [](auto& each) { return is_notable(each); });
}

}  // namespace verbena::trace
