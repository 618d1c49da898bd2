#include "lab/trace/capture.hpp"

#include <pcap/pcap.h>

#include <filesystem>

#include "lab/trace/comment_reader.hpp"
#include "lab/trace/printable.hpp"
#include "os/descriptor.hpp"

namespace verbena::trace {
namespace {

using Pcap = std::unique_ptr<pcap_t, decltype(&pcap_close)>;

Result<Pcap> open_pcap(const std::string& path) {
  const std::string name = printable(path);
  const std::string reading = "read " + name;
  const auto close = [](FILE* open) { std::fclose(open); };
  std::unique_ptr<FILE, decltype(close)> file{std::fopen(path.c_str(), "rbe"), close};
  if (!file) return os::failed_to(reading);
  if (std::ungetc(std::fgetc(file.get()), file.get()) == EOF) {
    if (std::ferror(file.get()) != 0) return os::failed_to(reading);
    return refuse(EINVAL, "{} is empty", name);
  }

  char error[PCAP_ERRBUF_SIZE] = "";
  Pcap pcap{pcap_fopen_offline_with_tstamp_precision(file.get(), PCAP_TSTAMP_PRECISION_NANO, error),
            pcap_close};
  if (!pcap) return refuse(EINVAL, "{} is not a pcap or pcapng capture: {}", name, error);
  std::ignore = file.release();  // pcap_close() closes it.
  return pcap;
}

/// Bounded, so that no difference of two overflows. We asked for nanoseconds in `tv_usec`.
Duration time_of(const timeval& stamp) {
  const auto bounded = [](std::int64_t count) { return std::clamp(count, {0}, {UINT32_MAX}); };
  return std::chrono::seconds{bounded(stamp.tv_sec)} + Duration{bounded(stamp.tv_usec)};
}

/// Several processes append to one file, so its order is only roughly that of time.
void sort_by_time(Capture& capture, Duration end) {
  if (!std::ranges::is_sorted(capture.packets, {}, &Packet::time))
    std::ranges::stable_sort(capture.packets, {}, &Packet::time);
  const Duration start = capture.packets.front().time;
  for (Packet& packet : capture.packets) packet.time -= start;
  capture.length = end - start;
}

std::string describe_read_error(pcap_t* pcap, std::uint64_t frames) {
  if (std::feof(pcap_file(pcap)) != 0) {
    return text("The file is cut off in mid-packet, after {}; its writer may have been killed.",
                counted(frames, "whole frame"));
  }
  return text("The file cannot be read after {}: {}.", counted(frames, "frame"),
              printable(pcap_geterr(pcap)));
}

tl::unexpected<Error> refuse_without_roce(const Capture& capture, std::uint64_t frames) {
  std::string reason = frames == 0
                           ? text("{} has no RoCEv2 in it: it holds no packets", capture.name)
                           : text("{} has no RoCEv2 in it: no BTH behind UDP port 4791 in its {}",
                                  capture.name, counted(frames, "frame"));
  for (const std::string& warning : capture.warnings)
    append_listed(reason, warning, reason.ends_with('.') ? " " : ". ");
  return refuse(ENODATA, "{}", reason);
}

}  // namespace

Result<Capture> read_capture(const std::string& path) {
  VERBENA_TRY(pcap, open_pcap(path));
  Capture capture{.name = printable(path)};
  const int link_type = pcap_datalink(pcap.get());
  const auto link_layer = LinkLayer::of(link_type);
  if (!link_layer) {
    return refuse(EINVAL, "the link type of {} is {}; only Ethernet, Linux cooked and raw IP work",
                  capture.name, pcap_datalink_val_to_description_or_dlt(link_type));
  }

  CommentReader comments{pcap.get()};
  std::uint64_t frames = 0, runts = 0;
  Duration end{};
  pcap_pkthdr* frame = nullptr;
  const std::uint8_t* bytes = nullptr;
  int status = 0;
  while ((status = pcap_next_ex(pcap.get(), &frame, &bytes)) == 1) {
    ++frames;
    end = std::max(end, time_of(frame->ts));
    std::string comment = comments.take(frame->caplen);
    const auto datagram = link_layer->unwrap({bytes, frame->caplen});
    if (!datagram) continue;
    if (auto packet = decode(*datagram)) {
      packet->time = time_of(frame->ts);
      packet->frame = frames;
      packet->comment = std::move(comment);
      capture.packets.push_back(std::move(*packet));
    } else {
      ++runts;
    }
  }

  if (status == PCAP_ERROR) capture.warnings.push_back(describe_read_error(pcap.get(), frames));
  if (runts != 0) {
    capture.warnings.push_back(
        text("Left out: {} too short for a BTH. Is the snap length too small?",
             counted(runts, "packet")));
  }
  if (capture.packets.empty()) return refuse_without_roce(capture, frames);
  if (comments.is_unseekable())
    capture.warnings.emplace_back("Comments, such as injected faults, cannot be read from a pipe.");
  sort_by_time(capture, end);
  return capture;
}

bool is_capture(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && open_pcap(path);
}

}  // namespace verbena::trace
