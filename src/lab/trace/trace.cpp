#include "lab/trace/trace.hpp"

#include <fstream>
#include <iostream>
#include <set>

#include "lab/trace/page.hpp"
#include "lab/trace/printable.hpp"
#include "lab/trace/terminal.hpp"
#include "os/descriptor.hpp"

namespace verbena::trace {
namespace {

Result<Qpn> parse_qpn(std::string_view typed) {
  if (const auto qpn = parse_number(typed); qpn && *qpn <= kMax24Bits)
    return static_cast<Qpn>(*qpn);
  return refuse(EINVAL, "--qp takes a QP number of 24 bits, such as 17 or 0x11, not \"{}\"",
                printable(typed));
}

std::string list_qps(std::span<const Connection> connections) {
  constexpr std::size_t kMostListed = 12;
  std::set<Qpn> qpns;
  for (const Connection& connection : connections) {
    for (const Endpoint& end : connection.ends) {
      if (end.qpn) qpns.insert(*end.qpn);
    }
  }
  std::string list;
  for (std::size_t listed = 0; const Qpn qpn : qpns) {
    if (listed++ == kMostListed) return text("{} and {} more", list, qpns.size() - kMostListed);
    append_listed(list, text("{:#x}", qpn));
  }
  return list.empty() ? "none" : list;
}

Result<std::vector<Story>> tell_stories(const Capture& capture, std::optional<Qpn> qpn,
                                        Grain grain) {
  const std::vector<Connection> connections = find_connections(capture.packets);
  std::vector<Story> stories;
  for (const Connection& connection : connections) {
    if (!qpn || connection.ends[kLeft].qpn == qpn || connection.ends[kRight].qpn == qpn)
      stories.push_back(tell(connection, capture.length, grain));
  }
  if (qpn && stories.empty())
    return refuse(ENOENT, "{} has no QP {:#x}; it has {}", capture.name, *qpn,
                  list_qps(connections));
  return stories;
}

bool wants_colour() {
  const auto variable = [](const char* name) {
    const char* const value = std::getenv(name);
    return std::string_view{value ? value : ""};
  };
  return isatty(STDOUT_FILENO) == 1 && variable("NO_COLOR").empty() && variable("TERM") != "dumb";
}

Result<> save_page(const std::string& path, const Capture& capture,
                   std::span<const Story> stories) {
  // Whichever capture it is: with two names on the command line, they are easily swapped.
  if (is_capture(path))
    return refuse(EEXIST, "{} is a capture; give --html another file to write", printable(path));
  const std::string writing = "write " + printable(path);
  std::ofstream file{path};
  if (!file) return os::failed_to(writing);
  write_page(file, capture, stories);
  if (!file.flush()) return os::failed_to(writing);
  return {};
}

}  // namespace

Result<> draw(const Options& options) {
  std::optional<Qpn> only;
  if (options.qpn) {
    VERBENA_TRY(qpn, parse_qpn(*options.qpn));
    only = qpn;
  }
  VERBENA_TRY(capture, read_capture(options.capture));
  VERBENA_TRY(stories,
              tell_stories(capture, only, options.each_packet ? Grain::packets : Grain::messages));

  if (!options.page) {
    print_diagrams(std::cout, capture, stories, wants_colour());
  } else if (options.page->empty()) {
    write_page(std::cout, capture, stories);
  } else {
    return save_page(*options.page, capture, stories);
  }
  if (!std::cout.flush()) return os::failed_to("write to standard output");
  return {};
}

}  // namespace verbena::trace
